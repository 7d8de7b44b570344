"""Finding the user's own modules that a job's code imports, as opposed to installed ones."""

import ast
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.spec import imports

_PACKAGE = Path(__file__).parent.parent
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def local_modules(import_strings: Iterable[str], workdir: str) -> list[Path]:
    """The files of those modules. It imports the user's code, so use `call_isolated`.

    Importing finds what the code needs at once, even if it changes the path. Reading the code then
    finds what its functions import when they run.
    """
    imports.make_importable(workdir)
    before = set(sys.modules)
    for text in import_strings:
        # Other checks report a mistake better. What follows a colon may be an id of Gymnasium.
        with suppress(BadInput):
            imports.load(f"{text.rpartition(':' if ':' in text else '.')[0]}:__name__")
    loaded = [module for name, module in list(sys.modules.items()) if name not in before]
    files = [vars(module).get("__file__") for module in loaded if hasattr(module, "__dict__")]
    waiting, found = [Path(os.path.abspath(file)) for file in files if isinstance(file, str)], set()
    while waiting:
        if (file := waiting.pop()) not in found and _is_local(file):
            found.add(file)
            waiting += _imported_by(file)
    return sorted(found)


def _is_local(file: Path) -> bool:
    kinds = ("stdlib", "platstdlib", "purelib", "platlib")
    installed = [*map(sysconfig.get_path, kinds), site.getusersitepackages(), str(_PACKAGE)]
    in_packages = _INSTALL_FOLDERS & set(file.parts)
    is_installed = in_packages or any(file.is_relative_to(folder) for folder in installed)
    is_installed = is_installed or not _targets(*sys.path).isdisjoint([file, *file.parents])
    return file.suffix == ".py" and not is_installed and file.is_file()


@cache
def _targets(*folders: str) -> set[Path]:
    """The packages that `pip install --target` has put into these folders."""
    return {
        Path(os.path.abspath(folder), re.split("[/,]", line)[0])
        for folder in folders
        if Path(folder).name not in _INSTALL_FOLDERS
        for record in Path(folder).glob("*.dist-info/RECORD")
        for line in record.read_text().splitlines()
        if line
    }


def _imported_by(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield from _files_of(alias.name)
            case ast.ImportFrom(module, names, level):
                within = [str(file.parents[level - 1])] if level else None
                for alias in names:
                    yield from _files_of(f"{module or ''}.{alias.name}".strip("."), within)
            case ast.Call(function, [name, *_]) if "import_module" in ast.unparse(function):
                yield from _files_named_by(name, file)


def _files_named_by(name: ast.expr, file: Path) -> Iterator[Path]:
    """Every file that `import_module(name)` might import, if the name is computed at run time."""
    match name:
        case ast.Constant(str(text)) if not text.startswith("."):
            yield from _files_of(text)
        case ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start))):
            yield from _files_of(start.rpartition(".")[0])
            yield from file.parent.joinpath(*start.split(".")[:-1]).glob("*.py")
        case _:
            yield from file.parent.glob("*.py")


def _files_of(name: str, within: list[str] | None = None) -> Iterator[Path]:
    """The files of a module and of its packages, found without importing them."""
    for part in filter(str.isidentifier, name.split(".")):
        try:
            spec = (
                importlib.util.find_spec(part)
                if within is None
                else PathFinder.find_spec(part, within)
            )
        except (ImportError, ValueError):
            return
        if spec and spec.origin:
            yield Path(os.path.abspath(spec.origin))
        if not (within := list((spec and spec.submodule_search_locations) or [])):
            return
