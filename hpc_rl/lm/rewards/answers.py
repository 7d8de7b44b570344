"""The built-in rewards: 1 if the response's final answer equals the label, else 0."""

import re
from decimal import Decimal
from fractions import Fraction

from hpc_rl.lm.sample import Sample

# A minus that follows a number or a word is a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\?[$€£]|\\[,!]|(?<=\{,)\}|\{(?=,\})")
# "#### 72" marks an answer, but "#### 2. Add them up" is a Markdown heading.
_MARKED = re.compile(r"####[ \t*]*(?!\d+[.):][ \t*]+\w)(-?\.?\d.*)")
_SCIENTIFIC = re.compile(r"[-+]?\d{1,99}(?:\.\d{1,99})?[eE][-+]?\d{1,3}")
_WORDLESS = re.compile(r"[-+\d\s.,()']+")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_MAX_DIGITS = 1000


def gsm8k(sample: Sample) -> float:
    """Compares numbers: the one after the last ####, else in the last box, else the last one."""
    return float(_final_number(sample.response) == expected_number(sample.label))


def expected_number(label: object) -> Fraction:
    """What `gsm8k` makes of a label. One such as 2,5 or (3) is refused, and not guessed at."""
    text = _text_of(label).strip().replace("\N{MINUS SIGN}", "-")
    if _SCIENTIFIC.fullmatch(text):
        return Fraction(text)
    if (number := _final_number(text)) is None or _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(
            f"The gsm8k reward needs a number in the label, which is {label!r}. "
            "Check data.answer_key, or use the math reward."
        )
    if _WORDLESS.fullmatch(text) and not _NUMBER.fullmatch(text.lstrip("+").rstrip(".")):
        raise ValueError(f"The label {label!r} is not one plain number. Write it as in -1234.5.")
    return number


def math(sample: Sample) -> float:
    """Compares expressions, sets and intervals with math-verify, which needs the main thread."""
    from math_verify import parse, verify

    label = _text_of(sample.label).rpartition("####")[2].strip()
    # math-verify reads LaTeX only between delimiters, and data sets mostly give it bare.
    delimited = re.search(r"\\boxed|(?<!\\)\$.*\$|\\\(|\\\[", label, re.DOTALL)
    expected = parse(label if delimited else f"\\boxed{{{label}}}")
    if not expected:
        raise ValueError(f"The math reward finds no answer in the label {sample.label!r}.")
    return float(verify(expected, parse(sample.response)))


def _text_of(label: object) -> str:
    if label is None or label == "":
        raise ValueError("The sample has no label. Set data.answer_key to the column of answers.")
    # str() would write 0.00001 as 1e-05.
    return f"{Decimal(str(label)):f}" if isinstance(label, float) else str(label)


def _final_number(text: str) -> Fraction | None:
    text = _DECORATION.sub("", text.replace("\N{MINUS SIGN}", "-"))
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    if marked := _MARKED.findall(text):
        numbers = list(_NUMBER.finditer(marked[-1]))[:1]
    else:
        numbers = list(_NUMBER.finditer(_last_box(text) or text))
    if not numbers or len(numbers[-1][0]) > _MAX_DIGITS:
        return None
    minus, digits, divisor = numbers[-1].groups("")
    return Fraction(minus + digits.replace(",", "")) / int(divisor or 1)


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for position, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:position]
    return None
