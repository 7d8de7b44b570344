"""Parsing numbers, durations, sizes and booleans. A ValueError says what was expected."""

import math
import re
from typing import Any

_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_NUMBER = re.compile(rf"[-+]?{_DECIMAL}(?:[eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_RADIX = re.compile(r"0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100}")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_CLOCK = re.compile(r"(?:(?:([0-9]{1,9})-)?([0-9]{1,9}):)?([0-9]{1,9}):([0-5]?[0-9])")
_SPAN = re.compile(rf"({_DECIMAL}) *([a-z]+) *")
_SIZE = re.compile(rf"({_DECIMAL}) *(?:([kmgt])i?)?b?")

_SECONDS_IN = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def number(text: str) -> float:
    digits = text.replace("_", "")
    if not _NUMBER.fullmatch(digits) or not math.isfinite(float(digits)):
        raise ValueError("a number, such as 0.5 or 1e-6")
    return float(digits)


def integer(text: str) -> int:
    digits = text.replace("_", "")
    if not _NUMBER.fullmatch(digits) or not float(digits).is_integer():
        raise ValueError("a whole number")
    value = int(digits) if _INTEGER.fullmatch(digits) else int(float(digits))
    if abs(value) >= 2**63:
        raise ValueError("a whole number of at most 18 digits")
    return value


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[text.lower()]


def duration(text: str) -> float:
    """In seconds. With colons it reads as in sbatch: [[days-]hours:]minutes:seconds."""
    if _NUMBER.fullmatch(text):
        return number(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spans = _SPAN.findall(text[:100])
    if not spans or _SPAN.sub("", text[:100]) or any(unit not in _SECONDS_IN for _, unit in spans):
        raise ValueError("a duration, such as 90s, 30m, 2h or 1:30:00")
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in spans)


def size(text: str) -> int:
    """In bytes. K, M, G and T are powers of 1024, as in sbatch."""
    match = _SIZE.fullmatch(text.lower()) if len(text) < 20 else None
    if not match:
        raise ValueError("a size, such as 512M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def untyped(text: str) -> Any:
    """What YAML 1.2's core schema makes of unquoted text that is not null."""
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return boolean(text)
    if _INTEGER.fullmatch(text):
        return int(text)
    if _RADIX.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        raise ValueError("finite, since a job is stored as JSON. Write a large number, or quote it")
    return number(text) if _NUMBER.fullmatch(text) else text


def looks_like_number(text: str) -> bool:
    return any(form.fullmatch(text) for form in (_NUMBER, _RADIX, _NOT_FINITE))
