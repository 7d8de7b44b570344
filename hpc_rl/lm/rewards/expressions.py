"""The `math` reward, for answers that are expressions, sets or intervals."""

import re
from typing import Any

from hpc_rl.lm.rewards.answers import label_text, last_box
from hpc_rl.lm.sample import Sample

_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$.*\$|\\\(|\\\[", re.DOTALL)
_FORMULA = re.compile(r"(?<!\\)(\$\$?).{1,999}?\1|\\[(\[].{1,999}?\\[)\]]", re.DOTALL)
_STATED = re.compile(r"answer(?: is\b|\W{0,2}:)[\s:*]*|<answer>\s*|####\s*", re.IGNORECASE)
# A word of prose, as opposed to a variable, a command or a function.
_WORD = re.compile(r"(?<!\S)[*(]*(?!sqrt|pi\b|sin|cos|tan|log|ln\b)[A-Za-z']{2,}[*).,:;!?]*(?!\S)")
_PLAIN_NUMBER = re.compile(r"[-+$\\]*[\d,.]+\\?%?")
# math-verify would read the e as Euler's number.
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?![\w.]\w)")
# math-verify's own: the decimals that must agree, and the digits to which it computes.
_DECIMALS, _DIGITS = 6, 15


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
    from math_verify import parse

    return list(parse(_SCIENTIFIC.sub(lambda n: rf"{n[1]}\times10^{{{int(n[2])}}}", text)))


def _with_delimiters(answer: str) -> str:
    """Puts a bare final expression into a box. Of 2\\sqrt{3}, math-verify would read only the 2."""
    if last_box(answer)[1]:
        return answer
    *before, last = _STATED.split(answer.replace("</answer>", "\n"))
    lines = last.strip().splitlines() or [""]
    line = lines[0] if before else lines[-1]
    formula = _FORMULA.search(last.strip())
    if before and formula and formula.start() < len(line):
        return f"The answer is {formula[0]}"
    if _DELIMITED.search(line):
        return answer
    spans = [span.strip(" .,;:*") for span in _WORD.split(line)]
    spans = [span for span in spans if re.search(r"[\d\\]", span)]
    if not spans:
        return f"\\boxed{{{line.strip(' .*')}}}" if before and len(line.split()) == 1 else answer
    span = spans[0] if before else spans[-1]
    return f"The answer is {span}" if _PLAIN_NUMBER.fullmatch(span) else f"\\boxed{{{span}}}"


def _leading_zeros(parsed: Any) -> int:
    """How many follow the decimal point in the smallest number that is part of an expression."""
    from sympy import Basic, Expr, MatrixBase, log, preorder_traversal

    roots = list(parsed) if isinstance(parsed, MatrixBase) else [parsed]
    parts = (part for root in roots if isinstance(root, Basic) for part in preorder_traversal(root))
    sizes = (abs(part.evalf(3)) for part in parts if isinstance(part, Expr) and part.is_number)
    small = [size for size in sizes if size.is_Float and 0 < size < 0.01]
    return min(int(-log(min(small), 10).evalf(3)), 1000) if small else 0
