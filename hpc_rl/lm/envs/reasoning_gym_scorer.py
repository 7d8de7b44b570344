"""Inside the sandbox: prints reasoning-gym's score for the answer on standard input."""

import ast
import builtins
import contextlib
import importlib.util
import os
import pickle
import re
import sys
import types
import unicodedata
from pathlib import Path
from typing import Any

_MATHEMATICAL = {"abs", "min", "max", "pow", "round", "sum"}


def _skip_package_imports() -> None:
    """Its `__init__` files import every task, which takes ten times as long as scoring."""
    spec = importlib.util.find_spec("reasoning_gym")
    assert spec and spec.origin, "reasoning-gym is not installed in the sandbox"
    root = Path(spec.origin).parent
    kinds = (
        each for each in root.iterdir() if each.is_dir() and each.name not in ("data", "coaching")
    )
    for folder in (root, *kinds):
        name = ".".join(folder.relative_to(root.parent).parts)
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    # Its modules import each other in a circle, which only works from here.
    importlib.import_module("reasoning_gym.coaching")


def _is_code(answer: str) -> bool:
    """Whether an answer that SymPy would evaluate could do more than mathematics."""
    names = set(re.findall(r"[^\W\d]\w*", unicodedata.normalize("NFKC", answer)))
    return bool(
        re.search(r"""['"_]|\.\s*[^\W\deE]""", answer)
        or (names - _MATHEMATICAL) & set(dir(builtins))
    )


def _main() -> None:
    _skip_package_imports()
    kind, config, entry, answer = pickle.load(sys.stdin.buffer)
    dataset, module = kind(config), vars(sys.modules[kind.__module__])

    def evaluate(text: str, *namespaces: Any) -> Any:
        """An answer that was run could read the right one from its caller."""
        return ast.literal_eval(text.strip()) if text.strip() in answer else eval(text, *namespaces)

    module["eval"] = evaluate
    print("ready", flush=True)
    has_sympy = "sympy" in sys.modules and bool({"sympy", "sp", "parse_expr"} & module.keys())
    with contextlib.redirect_stdout(sys.stderr):
        score = 0.0 if has_sympy and _is_code(answer) else dataset.score_answer(answer, entry)
    print(float(score), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main()
