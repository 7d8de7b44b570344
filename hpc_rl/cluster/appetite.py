"""Sizes, for reading."""

_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))


def amount(size: float) -> str:
    unit, scale = next((each for each in _UNITS if size >= each[1]), _UNITS[-1])
    return f"{size / scale:.3g} {unit}"
