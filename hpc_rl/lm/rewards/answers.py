"""Where the final answer stands, in a label and in a response."""

import re
import reprlib
from decimal import Decimal

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_DATA_AS_TEXT = re.compile(r"""\s*(?:\{\s*["']\w+["']\s*:|\[\s*["'])""")


def label_text(label: object) -> str:
    """The label as text. Raises ValueError unless it is one value, or a list of one."""
    if isinstance(label, list | tuple) and len(label) == 1:
        label = label[0]
    if label is None or label == "":
        raise ValueError("The sample has no label. Set data.answer_key to the column of answers.")
    is_nested = isinstance(label, str) and _DATA_AS_TEXT.match(label)
    if is_nested or isinstance(label, dict | list | tuple | set | bytes):
        raise ValueError(
            f"The built-in rewards need a label that is one value, but it is {reprlib.repr(label)}."
            " Set data.answer_key to a field that is one."
        )
    # str() would write 0.00001 as 1e-05.
    return f"{Decimal(str(label)):f}" if isinstance(label, float) else str(label)


def final_part(label: str) -> str:
    """The answer in a label or a whole solution: what follows ####, else its last box, else all."""
    if "####" in label:
        return label.rpartition("####")[2].strip()
    return (last_box(label)[1] or label).strip()


def last_box(text: str) -> tuple[int, str]:
    """The start and the content of the last closed box that is not empty, or else -1 and ""."""
    starts = {box.end() - 1: box.start() for box in _BOX.finditer(text)}
    found, opened = (-1, ""), []
    for brace in _BRACE.finditer(text, min(starts, default=len(text))):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened and (start := opened.pop()) in starts:
            content = text[start + 1 : brace.start()]
            found = max(found, (starts[start], content)) if content.strip() else found
    return found
