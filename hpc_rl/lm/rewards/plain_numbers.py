"""The `gsm8k` reward, for answers that are one plain number."""

import re
from fractions import Fraction

from hpc_rl.lm.rewards.answers import final_part, label_text, last_box
from hpc_rl.lm.sample import Sample

_MAX_DIGITS = 1000
# Applied in order, they turn LaTeX and typography into plain numbers and words.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\N{MINUS SIGN}|\N{EN DASH}(?=\d)|-\\[,;:]\s*", "-"),
        (
            r"\\?[$€£¥]|\\!|(?<=\{,)\}|\{(?=,\})|\\[()\[\]]|\\left|\\right|\*\*(?!\d)|(?<!\d)\*\*",
            "",
        ),
        (r"(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}\b)", ","),
        (r"\\(?:text\w{0,2}|math\w{2}|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\^\{?\\circ\}?|\\%|\\[,;: ]|\\q?quad|\\approx|[~≈]", " "),
        # The power of a unit, as in m^2.
        (r"(?<=[a-zA-Z])\^(?:[23]\b|\{[23]\})", ""),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\s*(?:\{\s*(-?\d+)\s*\}|(\d))\s*(?:\{\s*(\d+)\s*\}|(\d))", r"\1\2/\3\4"),
        (r"(?<=\d)\s*(?:\\times|\\cdot|[×x*])\s*10\^\{?([-+]?\d+)\}?", r"e\1"),  # noqa: RUF001
    ]
]
# A minus that follows a number or a word is a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,3}(?: \d{3})+(?![\d/])|\d+)(?:\.\d+)?"
    r"|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d+)|(?: +(?P<parts>\d+))?/(?P<divisor>0*[1-9]\d*))?"
)
# A number with one of these beside it is part of something else: a root, a power, a time.
_JOINED_BEFORE = re.compile(r"(?:\^[{(]?|\\sqrt\W{0,2}|sqrt\(|√\(?|\}\s*\{|\d:|\S/|\\frac\s*\{)$")
_JOINED_AFTER = re.compile(r"\s*(?:\^|\\sqrt|√|\\pi|π|\\[dt]?frac)|[²³½¼¾]|:\d|/\d|[xyz]\b")
# "#### 72" marks an answer, but "#### 2. Add them up" and "#### 1st day" are Markdown headings.
_MARKED = re.compile(r"####[ \t]*(?!\d+(?:[.):][ \t]+\w|st\b|nd\b|rd\b|th\b))(-?\.?\d.*)")
# What may stand around the number in a label or a box: words and units, and no other mathematics.
_WORDS_BEFORE = re.compile(r"\+|(?:[^\W\d]|[\s:=,'])*")
_WORDS_AFTER = re.compile(r"(?:[^\W\d]|[\s%°./,]|\([^\d()]*\))*")
_CHANGES_IT = re.compile(
    r"(?i:\b(?:hundred|thousand|[mbt]r?illion|bn|dozen|half|third|quarter|fifth|minus|negative|sqrt"
    r"|root|ln|log|pi|than|least|most)s?\b)|[π¼-¾⅐-⅟⁰⁴-⁹]|^[²³]|^\s*[kMB]\b|^/?[a-fi-knp-rt-z]\b"
)


def gsm8k(sample: Sample) -> float:
    """1 if the answer's final number is the label's, else 0."""
    return float(expected_number(sample.label) == _final_number(sample.answer))


def expected_number(label: object) -> Fraction:
    """The number in a label, for `gsm8k`. An ambiguous one, such as 2,5 or 12:30, is refused."""
    text = label_text(label)
    if text.isascii() and text.isdigit() and len(text) < _MAX_DIGITS:
        return Fraction(int(text))
    text = _plain(final_part(text)).strip()
    found = _NUMBER.search(text)
    if not found:
        raise ValueError(
            f"The gsm8k reward needs a number in the label, which is {text[:80]!r}. "
            "Check data.answer_key, or use the math reward."
        )
    if " " in found["digits"] or (number := _lone_value(found)) is None:
        raise ValueError(
            f"The label {str(label)[-80:]!r} is not one plain number. Write it as in -1234.5, "
            "after #### if it ends a solution, or use the math reward."
        )
    return number


def _final_number(answer: str) -> Fraction | None:
    """The number of the last #### or box, whichever comes later, or else the last number."""
    box_at, box = last_box(answer)
    if marked := _MARKED.findall(_plain(answer[max(box_at, 0) :])):
        found = _NUMBER.search(marked[-1])
    elif box:
        *working, result = _plain(box).strip(" {}").split("=")
        found = _NUMBER.search(re.sub(r"^-\s+", "-", result.strip()))
        has_several = len(working) > 1 and re.search(r"\b(?:or|and)\b|, ", "=".join(working))
        return _lone_value(found) if found and not has_several else None
    else:
        found = next(reversed(list(_NUMBER.finditer(_plain(answer)))), None)
    return _value(found) if found else None


def _lone_value(found: re.Match[str]) -> Fraction | None:
    """None unless the number is all that its text says, units aside."""
    before, after = found.string[: found.start()], found.string[found.end() :]
    if not (_WORDS_BEFORE.fullmatch(before) and _WORDS_AFTER.fullmatch(after)):
        return None
    is_changed = _CHANGES_IT.search(after) or _CHANGES_IT.search(f". {before}")
    return None if is_changed else _value(found)


def _plain(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _value(found: re.Match[str]) -> Fraction | None:
    """None for a number that is only part of an expression, or too long to be meant."""
    text, start = found.string, found.start()
    if _JOINED_BEFORE.search(text, max(0, start - 10), start) or _JOINED_AFTER.match(
        text, found.end()
    ):
        return None
    if len(found[0]) > _MAX_DIGITS or abs(int(found["exponent"] or 0)) > _MAX_DIGITS:
        return None
    number = Fraction(f"{re.sub('[, ]', '', found['digits'])}e{found['exponent'] or 0}")
    divisor = int(found["divisor"] or 1)
    number = number + Fraction(int(found["parts"]), divisor) if found["parts"] else number / divisor
    return -number if found["minus"] else number
