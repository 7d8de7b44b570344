"""The `math` reward, for answers that are expressions, sets or intervals."""

import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from hpc_rl.lm.rewards.answers import label_text, last_box
from hpc_rl.lm.sample import Sample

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
