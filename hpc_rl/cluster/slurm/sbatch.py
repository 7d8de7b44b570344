"""Running sbatch on a script that submitit writes, without the defaults that a site might refuse.

A job runs a plain command, not a pickled function: submitit moves the pickle into place after
sbatch returns, which a killed submitter never does and an NFS client may not see for a minute.
"""

import re
import shlex
import subprocess
import tempfile

from submitit import SlurmExecutor

from hpc_rl.cluster.executors import (
    JobLimitReached,
    JobRefused,
    QueueFull,
    SubmissionUnconfirmed,
    warn_if_slow,
)
from hpc_rl.cluster.job_env import clean_environment
from hpc_rl.cluster.slurm.options import Options
from hpc_rl.cluster.slurm.script import BatchScript

# What sbatch prints, by what it means.
_QUEUE_FULL = re.compile("sleeping and retrying|Resource temporarily unavailable")
_USERS_LIMIT = re.compile(r"(Max|Grp)Submit")
_NO_ANSWER = re.compile(
    "timed out|Unable to contact slurm controller|Zero Bytes were transmitted|"
    "Connection (refused|reset)|in standby mode|Unexpected (missing socket|message received)"
)


class _ScriptWriter(SlurmExecutor):
    def __init__(self, batch: BatchScript) -> None:
        super().__init__(".")
        options, *others = self._components = batch.components
        # submitit would turn the underscores of a plugin's option into hyphens.
        verbatim = {name: value for name, value in options.items() if "_" in name}
        directives = _directives(verbatim)
        for component in others:
            directives += ["#SBATCH hetjob", *_directives(component)]
        self.update_parameters(
            additional_parameters={
                name.replace("-", "_"): value
                for name, value in options.items()
                if name not in verbatim
            },
            setup=[*directives, *batch.setup],
            use_srun=False,
            stderr_to_stdout=True,
            **dict.fromkeys(("time", "nodes", "wckey")),
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # A dry run needs no Slurm.

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        lines = super()._make_submission_file_text(command, uid).split("\n")
        if "signal" not in self._components[0]:
            # It may come a minute early, and kills children. Jobs watch their time limit instead.
            lines.remove(next(line for line in lines if line.startswith("#SBATCH --signal")))
        return "\n".join(lines)


def _directives(options: Options) -> list[str]:
    flags = (
        name if value is True else f"{name}={shlex.quote(str(value))}"
        for name, value in sorted(options.items())
    )
    return [f"#SBATCH --{flag}" for flag in flags]


def render(batch: BatchScript) -> str:
    return _ScriptWriter(batch)._make_submission_file_text(batch.command, "")


def forecast_start(batch: BatchScript) -> str:
    """What Slurm says of when it would start. Nothing is queued. Raises as `submit` does."""
    return _sbatch(batch, "--test-only")


def submit(batch: BatchScript) -> str:
    """Returns the job's id. Raises JobRefused or SubmissionUnconfirmed."""
    output = _sbatch(batch)
    found = re.search(r"Submitted batch job (\d+)", output) or re.search(r"job (\d+)", output)
    if not found:
        raise SubmissionUnconfirmed(f"sbatch printed no job id: {output}")
    return found[1]


def _sbatch(batch: BatchScript, *flags: str) -> str:
    # The environment would win over the script's own lines.
    names = (name for options in batch.components for name in options)
    overridden = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    environment = {n: value for n, value in clean_environment().items() if n not in overridden}
    # Slurm keeps its own copy of the script.
    with tempfile.NamedTemporaryFile("w", suffix=".sh", errors="surrogateescape") as script:
        print(render(batch), file=script, flush=True)
        with warn_if_slow("Waiting for Slurm to answer sbatch."):
            status, output = _run_sbatch(["sbatch", *flags, script.name], environment)
    if not status:
        return output
    if _QUEUE_FULL.search(output):
        raise QueueFull("The cluster's queue is full (MaxJobCount), or Slurm is overloaded.")
    if _NO_ANSWER.search(output):
        raise SubmissionUnconfirmed(output)
    raise (JobLimitReached if _USERS_LIMIT.search(output) else JobRefused)(output)


def _run_sbatch(command: list[str], environment: dict[str, str]) -> tuple[int, str]:
    """The exit status, and all that was printed."""
    try:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=environment,
        )
    except OSError as error:
        raise JobRefused(f"sbatch can't be run: {error.strerror}.") from None
    output = ""
    with process:
        for line in process.stdout or ():
            output += line
            if _QUEUE_FULL.search(line):
                # Otherwise it would try again for two minutes.
                process.kill()
                break
    return process.returncode, output.strip()
