"""The built-in rewards: `gsm8k` for plain numbers, and `math` for expressions and sets."""

import re
import reprlib
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import groupby
from typing import Any

from hpc_rl.lm.sample import Sample

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_DATA_AS_TEXT = re.compile(r"""\s*(?:\{\s*["']\w+["']\s*:|\[\s*["'])""")

# For gsm8k.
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

# For math.
_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$.*\$|\\\(|\\\[", re.DOTALL)
_STATED = re.compile(r"(?:answer(?: is\b|\W{0,2}:)|<answer>)[\s:*]*(.+)", re.IGNORECASE)
# A word of mathematics has letters only singly, or in the name of a command or a function.
_MATH_WORD = re.compile(
    r"(?:\\[A-Za-z]+(?![A-Za-z])|(?:sqrt|sin|cos|tan|log|ln)\(|[a-zA-Z](?![a-zA-Z])"
    r"|[-+*/=<>^_|,.\d(){}\[\]√π]|\\[{}])+"
)
# What math-verify would cut short outside delimiters: commands, powers, roots, pairs and sums.
_IS_FORMULA = re.compile(r"\\(?!text)|[√π^]|[a-z]\(|^[(\[].*,.*[)\]]$|[a-z] ?[-+] ?\d|\d[eE]\d")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?![\w.]\w)")
# math-verify's own: the decimals that must agree, and the digits to which it computes.
_DECIMALS, _DIGITS = 6, 15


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


def math(sample: Sample) -> float:
    """1 if math-verify finds the answer equal to the label, else 0. It needs the main thread."""
    from math_verify import verify

    label = label_text(sample.label).rpartition("####")[2].strip()
    # math-verify reads LaTeX only between delimiters, and data sets mostly give it bare.
    expected = _parse(label if _DELIMITED.search(label) else f"\\boxed{{{label}}}")
    if not expected:
        raise ValueError(f"The math reward finds no answer in the label {sample.label!r}.")
    given = _parse(_with_delimiters(sample.answer))
    if not verify(expected, given):
        return 0.0
    # Its tolerances are absolute, so it takes any two small numbers for equal.
    zeros = max(map(_leading_zeros, [*expected, *given]))
    return float(not zeros or verify(expected, given, _DECIMALS + zeros, _DIGITS + zeros))


def _parse(text: str) -> list[Any]:
    """2e-1 may be a fifth, or have Euler's number, so it gets both readings."""
    from math_verify import parse

    scientific = _SCIENTIFIC.sub(lambda n: rf"{n[1]}\times10^{{{int(n[2])}}}", text)
    return [each for reading in dict.fromkeys([text, scientific]) for each in parse(reading)]


def _with_delimiters(answer: str) -> str:
    """Puts a bare final formula into a box. Of 2\\sqrt{3}, math-verify would read only the 2."""
    if last_box(answer)[1]:
        return answer
    stated = _STATED.findall(answer.replace("</answer>", "\n"))
    with_numbers = [line for line in stated if re.search(r"[\d\\π]", line)]
    if stated and not re.search(r"[\d\\π]", answer) and len(stated[-1].split()) == 1:
        return f"\\boxed{{{stated[-1].strip(' .*')}}}"
    line = with_numbers[-1] if with_numbers else answer.strip().rpartition("\n")[2]
    runs = groupby(line.replace("**", "").split(), lambda word: bool(_MATH_WORD.fullmatch(word)))
    spans = [" ".join(words).rstrip(".,") for is_math, words in runs if is_math]
    spans = [span for span in spans if re.search(r"[\d\\π]", span)]
    if not spans or _DELIMITED.search(line) or "$$" in answer or "\\[" in answer:
        return answer
    span = re.sub(r" m\^[23]$", "", spans[0] if with_numbers else spans[-1])
    return f"\\boxed{{{span}}}" if _IS_FORMULA.search(span) else answer


def _leading_zeros(parsed: Any) -> int:
    """How many follow the decimal point in the smallest number that is part of an expression."""
    from sympy import Basic, Expr, MatrixBase, log, preorder_traversal

    roots = list(parsed) if isinstance(parsed, MatrixBase) else [parsed]
    parts = (part for root in roots if isinstance(root, Basic) for part in preorder_traversal(root))
    small = []
    for part in parts:
        # sympy gives up on some numbers, such as the floor of a huge one.
        with suppress(ArithmeticError):
            size = abs(part.evalf(3)) if isinstance(part, Expr) and part.is_number else None
            small += [size] if size is not None and size.is_Float and 0 < size < 0.01 else []
    return min(int(-log(min(small), 10).evalf(3)), 1000) if small else 0
