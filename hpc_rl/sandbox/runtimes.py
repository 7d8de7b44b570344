"""The commands that start a sandbox's Python: under bubblewrap, under Apptainer, or bare."""

import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from hpc_rl.errors import SandboxError
from hpc_rl.spec.sections.sandbox import SandboxSettings

_FOLDER = "/tmp/sandbox"
# Not all of /usr, under which some sites mount their users' folders.
_SYSTEM = [
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64")),
    *("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
]
_PATH = "/usr/local/bin:/usr/bin:/bin"
# Numerical libraries would start a thread for each of the node's cores, and pass the limit.
_DEFAULT_ENV = {"LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}

_GET_BUBBLEWRAP = (
    "It needs bubblewrap 0.8 or later, which `conda install -c conda-forge bubblewrap` installs "
    "without root, and a site that allows user namespaces."
)
_GET_APPTAINER = "sandbox.image needs Apptainer on the PATH, and python3 in the image."
_ALTERNATIVES = (
    "Where bubblewrap can't run, set sandbox.image to use Apptainer. To run the model's programs "
    "with all your own rights instead, set sandbox.isolation: none."
)


class Runtime(NamedTuple):
    """How to start Python in a sandbox."""

    name: str
    # It ends with the interpreter.
    command: list[str]
    environment: dict[str, str]
    # The program's working directory, which the sandbox makes.
    folder: str
    # What to check if it doesn't start.
    advice: str


def runtime_for(settings: SandboxSettings) -> Runtime:
    """Raises SandboxError if its program is not installed."""
    if settings.isolation == "none":
        folder = os.path.join(tempfile.gettempdir(), f"hpc-rl-sandbox-{secrets.token_hex(8)}")
        return Runtime("no isolation", [sys.executable], _environment(settings), folder, "")
    return _apptainer(settings) if settings.image else _bubblewrap(settings)


def _bubblewrap(settings: SandboxSettings) -> Runtime:
    advice = f"{_GET_BUBBLEWRAP} {_ALTERNATIVES}"
    command = [_program("bwrap", advice), "--unshare-all", "--unshare-user", "--as-pid-1"]
    command += ["--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox"]
    # In a user namespace of its own, a program could mount a disk of any size.
    command += ["--disable-userns", "--proc", "/proc", "--dev", "/dev"]
    for path in ("/tmp", "/dev/shm"):
        command += ["--size", str(settings.disk), "--tmpfs", path]
    python, bound = os.path.realpath(sys.executable), list[str]()
    for path in dict.fromkeys([*_SYSTEM, python, *_python_files(), *_site_libraries()]):
        if os.path.exists(path) and not _is_under(path, bound):
            command += ["--ro-bind", path, path]
            bound.append(path)
    for link in (str(Path(sys.executable).with_name(name)) for name in ("python", "python3")):
        command += [] if _is_under(link, bound) else ["--symlink", python, link]
    for path in settings.mounts:
        command += ["--ro-bind", path, path]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
    return Runtime("bubblewrap", [*command, python], _environment(settings), _FOLDER, advice)


def _apptainer(settings: SandboxSettings) -> Runtime:
    assert settings.image
    command = [_program("apptainer", _GET_APPTAINER), "--quiet", "exec", "--containall"]
    command += ["--no-init", "--no-eval", "--no-privs", "--net", "--network=none", "--pwd=/"]
    # Sites bind their shared filesystems into every container.
    command += ["--no-mount=bind-paths,hostfs,cwd,home"]
    command += [f"--bind={path}:{path}:ro" for path in settings.mounts]
    inside = {f"APPTAINERENV_{name}": v for name, v in (_DEFAULT_ENV | settings.env).items()}
    environment = {"PATH": os.environ.get("PATH", _PATH), **inside}
    command += [settings.image, "python3"]
    return Runtime("Apptainer", command, environment, _FOLDER, _GET_APPTAINER)


def _program(name: str, advice: str) -> str:
    """One that conda has put beside this Python comes first, since the system's may be too old."""
    folders = [os.path.join(prefix, "bin") for prefix in (sys.prefix, sys.base_prefix)]
    if found := shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")])):
        return found
    raise SandboxError(f"The sandbox can't start: there is no {name} here.\n{advice}")


def _python_files() -> list[str]:
    """This Python and its packages. The rest of an environment's folder may hold secrets."""
    prefixes = dict.fromkeys([sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix])
    return [os.path.join(p, name) for p in prefixes for name in ("lib", "lib64", "pyvenv.cfg")]


def _is_under(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _site_libraries() -> list[str]:
    """The library folders that environment modules have added, without which Python may not run."""
    paths = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [
        path
        for path in paths
        if os.path.isdir(path) and os.stat(path).st_uid != os.getuid() and "lib" in Path(path).name
    ]


def _environment(settings: SandboxSettings) -> dict[str, str]:
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{_PATH}"}
    libraries = {"LD_LIBRARY_PATH": os.pathsep.join(found)} if (found := _site_libraries()) else {}
    return _DEFAULT_ENV | path | libraries | settings.env
