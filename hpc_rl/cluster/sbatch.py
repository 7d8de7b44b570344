"""Submission through submitit, less the defaults of its that a site might refuse.

A job runs a plain command, not a pickled function: submitit moves the pickle into place after
sbatch returns, which a killed submitter never does and an NFS client may not see for a minute.
"""

import io
import shlex
import subprocess
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError

from hpc_rl.cluster.batch import Batch
from hpc_rl.cluster.executor import Refused
from hpc_rl.cluster.options import Options
from hpc_rl.cluster.scripts import inherited_names


class _Executor(SlurmExecutor):
    def __init__(self, folder: str, batch: Batch) -> None:
        super().__init__(folder)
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

    def _num_tasks(self) -> int:
        return 1  # Only for submitit's handle on the job, of which we keep the id.

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        lines = super()._make_submission_file_text(command, uid).split("\n")
        if "signal" not in self._components[0]:
            # It may come a minute early, and kills children. Jobs watch their time limit instead.
            lines.remove(next(line for line in lines if line.startswith("#SBATCH --signal")))
        return "\n".join(lines)

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # The environment would win over the script's own lines.
        names = (name for options in self._components for name in options)
        overridden = (f"SBATCH_{name.upper().replace('-', '_')}" for name in names)
        unset = (f"-u{name}" for name in (*inherited_names(), *overridden))
        return ["env", *unset, *super()._make_submission_command(submission_file_path)]


def _directives(options: Options) -> list[str]:
    flags = (
        name if value is True else f"{name}={shlex.quote(str(value))}"
        for name, value in sorted(options.items())
    )
    return [f"#SBATCH --{flag}" for flag in flags]


def render(batch: Batch) -> str:
    return _Executor(".", batch)._make_submission_file_text(batch.command, "")


def try_only(batch: Batch) -> str:
    """What Slurm says of when it would start. Nothing is queued."""
    with tempfile.NamedTemporaryFile("w", suffix=".sh") as script:
        print(render(batch), file=script, flush=True)
        *sbatch, file = _Executor(".", batch)._make_submission_command(Path(script.name))
        done = subprocess.run([*sbatch, "--test-only", file], capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stderr.strip())
    return done.stderr.strip()


def submit(batch: Batch) -> str:
    # Slurm keeps its own copy of the script. submitit prints a refusal as well as raising it.
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        try:
            return _Executor(folder, batch)._submit_command(batch.command).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            raise Refused(str(error)) from None
