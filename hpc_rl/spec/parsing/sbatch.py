"""Parsing sbatch options, in any spelling that sbatch accepts, into long names and values."""

import re
from collections.abc import Mapping

from hpc_rl.errors import BadInput, closest
from hpc_rl.spec.parsing import scalars
from hpc_rl.spec.parsing.document import YamlNode

_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile",
    "G": "gpus", "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill",
    "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks",
    "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose",
    "W": "wait", "w": "nodelist", "x": "exclude",
}  # fmt: skip

_FLAGS = {
    "consolidate-segments", "contiguous", "hold", "ignore-pbs", "no-requeue", "overcommit",
    "oversubscribe", "reboot", "spread-job", "spread-segments", "stepmgr",
    "use-min-nodes", "verbose",
}  # fmt: skip

_FLAGS_WITH_OPTIONAL_VALUE = {
    "exclusive", "get-user-env", "nice", "no-kill", "oom-kill-step", "propagate", "requeue",
    "resv-ports",
}  # fmt: skip

_WITH_VALUE = {
    "account", "acctg-freq", "batch", "bb", "bbf", "begin", "cluster-constraint", "clusters",
    "comment", "constraint", "container", "container-id", "core-spec",
    "cores-per-socket", "cpu-freq", "cpus-per-gpu", "cpus-per-task", "deadline", "delay-boot",
    "dependency", "distribution", "exclude", "export", "export-file", "extra", "extra-node-info",
    "gid", "gpu-bind", "gpu-freq", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task",
    "gres", "gres-flags", "hint", "job-name", "kill-on-invalid-dep", "licenses", "mail-type",
    "mail-user", "mcs-label", "mem", "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus",
    "network", "nodefile", "nodelist", "nodes", "ntasks", "ntasks-per-core", "ntasks-per-gpu",
    "ntasks-per-node", "ntasks-per-socket", "partition", "power", "prefer", "priority", "profile",
    "qos", "reservation", "segment", "signal", "sockets-per-node", "switches", "thread-spec",
    "threads-per-core", "time", "time-min", "tmp", "tres-bind", "tres-per-task", "uid",
    "wait-all-nodes", "wckey",
    # The Pyxis plugin's options. Unlisted, they would be taken for typos of sbatch's own.
    "container-env", "container-image", "container-mounts", "container-name", "container-save",
    "container-workdir",
}  # fmt: skip

_LOGS = "Logs go to the run directory: set run_dir, and read them with hpc-rl logs."
_RESERVED = {
    "array": "It has a task for each replica: set their number in rollout.backend, as in torch:d4.",
    "wrap": "To run commands before each job, list them in cluster.setup.",
    "output": _LOGS,
    "error": _LOGS,
    "open-mode": _LOGS,
    "input": "The jobs read no input, so remove it.",
    "wait": "Use hpc-rl submit --wait, or hpc-rl wait.",
    "parsable": "Use hpc-rl submit --parsable.",
    "test-only": "Use hpc-rl submit --test-only.",
    "quiet": "Remove it: sbatch would not print the job's id.",
    "chdir": "Remove it: paths in a job file are relative to that file.",
    **dict.fromkeys(("help", "usage", "version"), "It would submit nothing, so remove it."),
}

OPTIONS = sorted({*_FLAGS, *_FLAGS_WITH_OPTIONAL_VALUE, *_WITH_VALUE})
_KNOWN = sorted({*OPTIONS, *_RESERVED})
_OTHER_SPELLINGS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_OTHER_SCHEDULERS = {"cpus": "cpus-per-task", "memory": "mem", "queue": "partition"}

GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
# sbatch refuses two options from one of these sets.
_MUTUALLY_EXCLUSIVE = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"requeue", "no-requeue"},
    set(GPU_OPTIONS),
)


def overridden_options(beneath: Mapping[str, object], above: Mapping[str, object]) -> list[str]:
    """The options in `beneath` that `above` sets too, or excludes, as mem excludes mem-per-cpu."""
    kinds = [_exclusive_set(*option) for option in above.items()]
    return [
        name for name in beneath if name in above or _exclusive_set(name, beneath[name]) in kinds
    ]


def gres_entries(gres: object, *names: str) -> list[str]:
    """The entries for these resources, such as gpu:a100:2 for gpu, but not gpumem:20g."""
    entries = (re.sub(r"^gres[:/]", "", entry) for entry in str(gres).split(","))
    return [entry for entry in entries if re.split("[:=]", entry)[0] in names]


def names_gpus(gres: object) -> bool:
    """Whether a gres value asks for GPUs, whole or shared."""
    return bool(gres_entries(gres, "gpu", "shard", "mps"))


def _exclusive_set(name: str, value: object) -> set[str]:
    # gres may also ask for what isn't a GPU, such as a node's disk.
    name = "gpus" if name == "gres" and names_gpus(value) else name
    return next((kind for kind in _MUTUALLY_EXCLUSIVE if name in kind), {name})


def is_option(name: str) -> bool:
    return name.replace("_", "-") in _WITH_VALUE


def read_options(entries: dict[str, YamlNode], key: str) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for written, node in entries.items():
        subject = f"{node.place}: {key}.{written}"
        name = long_name(written, subject)
        if name in _RESERVED:
            raise BadInput(f"{subject} is set by hpc-rl itself. {_RESERVED[name]}")
        if name in options:
            raise BadInput(f"{subject} gives --{name} a second time. Keep one.")
        options[name] = _value(name, node, subject)
    return options


def long_name(written: str, subject: str) -> str:
    bare = written.lstrip("-")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]+", bare) and bare not in _SHORT:
        raise BadInput(f"{subject} is not an sbatch option. Write name: value, as in mem: 40G.")
    name = _SHORT.get(bare, bare.replace("_", "-"))
    name = _OTHER_SPELLINGS.get(name, name)
    if name in _KNOWN:
        return name
    # sbatch accepts the start of a name, if only one option starts that way.
    completions = [known for known in _KNOWN if known.startswith(name)]
    if len(completions) == 1:
        return completions[0]
    # Two swapped letters are a larger share of a short name.
    cutoff = 0.8 if len(name) > 5 else 0.75
    if meant := _OTHER_SCHEDULERS.get(name) or closest(name, _KNOWN, cutoff):
        raise BadInput(f"{subject} is not an sbatch option. Did you mean {meant}?")
    # A site's plugins add options, so leave any other name for sbatch to accept or refuse.
    return bare


def _value(name: str, node: YamlNode, subject: str) -> str | bool:
    text = _text(node, subject)
    if node.is_blank or (text.lower() == "true" and not node.quoted):
        if name in _WITH_VALUE:
            raise BadInput(f"{subject} needs a value. To remove the option, write false.")
        return True
    if node.is_null or (text.lower() == "false" and not node.quoted):
        return False
    if name == "dependency" and "singleton" in text:
        raise BadInput(
            f"{subject} is singleton, which would wait for nothing: each run's jobs have names of "
            "their own. Name a job, as in afterany:123."
        )
    if name in _FLAGS | _FLAGS_WITH_OPTIONAL_VALUE:
        try:
            return scalars.boolean(text)
        except ValueError:
            if name in _FLAGS:
                raise BadInput(f"{subject} is a flag. Write true or false.") from None
    return text


def _text(node: YamlNode, subject: str) -> str:
    parts = (
        [item.content for item in node.content]
        if isinstance(node.content, list)
        else [node.content]
    )
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts) or not "".join(texts).isprintable():
        raise BadInput(f"{subject} must be one line of text, as it would be given to sbatch.")
    text = ",".join(texts)
    # The brackets of a constraint such as [rack1|rack2] are Slurm's, not YAML's.
    return f"[{text}]" if isinstance(node.content, list) and re.search("[|&]", text) else text
