"""Backend strings, such as `sglang:d4t2`."""

import re
from typing import NamedTuple

from hpc_rl.errors import BadInput

_FORM = re.compile(r"(sglang|torch)(?::(?=.)(?:d([1-9][0-9]{0,4}))?(?:t([1-9][0-9]{0,2}))?)?")


class Backend(NamedTuple):
    engine: str
    replicas: int
    tp: int

    def __str__(self) -> str:
        return f"{self.engine}:d{self.replicas}t{self.tp}"


def parse_backend(text: str) -> Backend:
    match = _FORM.fullmatch(text)
    if not match:
        raise BadInput(
            f'"{text}" is not a backend. Write the engine (sglang or torch), the number of '
            "replicas and the GPUs of each, as in sglang:d4t2."
        )
    backend = Backend(match[1], int(match[2] or 1), int(match[3] or 1))
    if backend.engine == "torch" and backend.tp > 1:
        raise BadInput(f'"{text}" splits a replica over GPUs, which only sglang can do. Use t1.')
    return backend
