"""What the doctor says of one thing that it tried."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    # A note is a limit that runs can live with.
    verdict: Literal["ok", "note", "fault"]
    topic: str
    text: str
    mend: str = ""
