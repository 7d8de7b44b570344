"""Loading the user's code by import string: `module:name`, `module.name` or `file.py:name`."""

import importlib
import importlib.util
import inspect
import json
import linecache
import os
import sys
import threading
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType

from hpc_rl.errors import BadInput, did_you_mean, user_traceback
from hpc_rl.spec.sections.base import Section, values_of_kind

_COPIES_VARIABLE = "HPC_RL_SOURCE_COPIES"
_loading = threading.RLock()


def load(import_string: str) -> object:
    """The object that an import string names. A file runs once, and can import its neighbours."""
    source, name = split(import_string)
    with _loading:
        _install_finder()
        found: object = _load_file(Path(source)) if is_file(source) else _load_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise BadInput(
                f'Can\'t import {import_string}: {source} defines no "{name}".'
                + did_you_mean(part, public)
            )
        found = getattr(found, part)
    return found


def check_call(
    subject: str,
    function: Callable[..., object],
    arguments: Sequence[str],
    keywords: Mapping[str, object],
    fix: str,
) -> None:
    """Raise BadInput unless a user's function accepts these arguments. It is not called."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A compiled function may have no signature.
        return
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{key}=..." for key in keywords)])
        raise BadInput(
            f"{subject} takes ({', '.join(signature.parameters)}), but is called with ({given}): "
            f"{error}. {fix}"
        ) from None


def split(import_string: str) -> tuple[str, str]:
    """The module or file, and the name in it."""
    source, _, name = import_string.rpartition(":" if ":" in import_string else ".")
    if is_file(import_string):
        raise BadInput(f'"{import_string}" names only a file. Write {import_string}:name.')
    if not _is_dotted_name(name) or not (is_file(source) or _is_dotted_name(source)):
        raise BadInput(
            f'"{import_string}" is not an import string. Write file.py:name or package.module:name.'
        )
    return source, name


def is_file(source: str) -> bool:
    return source.endswith(".py")


def import_strings(job: Section) -> list[str]:
    """Those that a job names, without the built-ins' bare names."""
    return [text for _, text in values_of_kind(job, "import") if "." in text or ":" in text]


def python_files(job: Section) -> list[Path]:
    """The user's files that a job names, each once."""
    sources = (text.rpartition(":")[0] for _, text in values_of_kind(job, "import"))
    return list(dict.fromkeys(Path(source) for source in sources if is_file(source)))


def use_copies(copies: Mapping[Path, Path]) -> None:
    """From now on, here and in child processes, read each file's source from its copy.

    `__file__` stays the original, so the code still finds what lies beside it.
    """
    added = {os.path.abspath(file): os.path.abspath(copy) for file, copy in copies.items()}
    # Compressed, since a variable holds 128 kB at most, and a lab's package may have many files.
    os.environ[_COPIES_VARIABLE] = b64encode(
        zlib.compress(json.dumps(_copies() | added).encode())
    ).decode()
    _install_finder()


@contextmanager
def using_copies(copies: Mapping[str, str]) -> Iterator[None]:
    """Within the block, here and in child processes, these files are imported anew from copies."""

    def take_modules() -> dict[str, ModuleType]:
        files = {
            name: getattr(each, "__dict__", {}).get("__file__")
            for name, each in list(sys.modules.items())
        }
        return {name: sys.modules.pop(name) for name, file in files.items() if file in copies}

    with _loading:
        before, modules = os.environ.get(_COPIES_VARIABLE, ""), take_modules()
        use_copies({Path(file): Path(copy) for file, copy in copies.items()})
        try:
            yield
        finally:
            take_modules()
            sys.modules.update(modules)
            os.environ[_COPIES_VARIABLE] = before


def make_importable(folder: str | Path) -> None:
    """Add a folder at the end of the path, so that a user's random.py can't replace the library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _copies() -> dict[str, str]:
    return _unpacked(os.environ.get(_COPIES_VARIABLE, ""))


@lru_cache(1)
def _unpacked(text: str) -> dict[str, str]:
    return dict(json.loads(zlib.decompress(b64decode(text)))) if text else {}


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _load_module(name: str) -> ModuleType:
    with _import_errors_as_bad_input(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise BadInput(
        f"Can't import {name}: {sys.executable} has no such module. "
        "Install it, or name its file, as in folder/file.py:name."
    )


def _load_file(file: Path) -> ModuleType:
    file = Path(os.path.abspath(file))
    if not _exists(file):
        raise BadInput(f"Can't import {file}: there is no such file.")
    if in_package := _name_in_package(file):
        return _load_module(in_package)
    make_importable(file.parent)
    name = _module_name(file)
    if name not in sys.modules:
        module = importlib.util.module_from_spec(_spec(name, str(file)))
        sys.modules[name] = module
        try:
            with _import_errors_as_bad_input(str(file)):
                _CopyLoader(name, str(file)).exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _install_finder() -> None:
    if _CopyFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _CopyFinder)


def _exists(file: Path) -> bool:
    return os.path.isfile(_copies().get(str(file), file))


def _name_in_package(file: Path) -> str | None:
    """The full name of a file that lies in a package, which its relative imports need."""
    packages = list(takewhile(lambda folder: _exists(folder / "__init__.py"), file.parents))
    if not packages:
        return None
    top = packages[-1]
    make_importable(top.parent)
    make_importable(file.parent)
    name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    is_ours = _is_dotted_name(name) and _file_of(top.name) == str(top / "__init__.py")
    return name if is_ours else None


def _module_name(file: Path) -> str:
    """The name under which a neighbour would import the file, unless another module has it."""
    if _file_of(file.stem) == str(file):
        return file.stem
    return f"{file.stem.replace('.', '_')}_{zlib.crc32(os.fsencode(file)):08x}"


def _file_of(top_level_name: str) -> str | None:
    if top_level_name in sys.modules:
        return getattr(sys.modules[top_level_name], "__file__", None)
    spec = importlib.util.find_spec(top_level_name) if top_level_name.isidentifier() else None
    return spec.origin if spec else None


def _spec(name: str, file: str) -> ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, file, loader=_CopyLoader(name, file))
    assert spec, "a loader was given"
    return spec


class _CopyLoader(SourceFileLoader):
    """A loader that compiles the run's copy of a file, and neither reads nor writes bytecode."""

    def get_code(self, fullname: str) -> CodeType:
        source = Path(_copies().get(self.path, self.path)).read_bytes()
        # Tracebacks must show the lines that ran. An entry without a time is never refreshed.
        lines = source.decode(errors="replace").splitlines(keepends=True)
        linecache.cache[self.path] = (len(source), None, lines, self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class _CopyFinder:
    """A finder that uses the run's copy also where one of the user's files imports another."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        copies, base = _copies(), name.rpartition(".")[2]
        if not any(f"/{base}.py" in file or f"/{base}/" in file for file in copies):
            return None
        # An editable install has a finder of its own.
        others = sys.meta_path[sys.meta_path.index(_CopyFinder) + 1 :]
        found = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if found and found.origin:
            origin = os.path.abspath(found.origin)
            return _spec(name, origin) if origin in copies else None
        # The original has been deleted or moved.
        stems = [os.path.abspath(os.path.join(folder, base)) for folder in path or sys.path]
        for file in (each for stem in stems for each in (f"{stem}/__init__.py", f"{stem}.py")):
            if file in copies:
                return _spec(name, file)
        folders = [stem for stem in stems if any(file.startswith(f"{stem}/") for file in copies)]
        if found or not folders:
            return None
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = folders
        return namespace


@contextmanager
def _import_errors_as_bad_input(source: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        machinery = (__file__, importlib.__file__, "<frozen importlib")
        raise BadInput(f"Can't import {source}:\n{user_traceback(error, machinery)}") from None
