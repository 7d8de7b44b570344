"""The `hpc-rl` command. Each command imports what it needs when it runs: login nodes are slow."""

import io
import sys

from typer import Typer

from hpc_rl.cli import admin, check, export, init, learning, run, status
from hpc_rl.cli.output import note
from hpc_rl.errors import BadInput, RunError

app = Typer(
    help="Asynchronous reinforcement learning as ordinary Slurm jobs.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(init.init, check.doctor, check.check, check.bench, run.run, run.submit),
    *(run.wait, status.status, status.logs, status.top, export.report, export.wandb),
    *(run.cancel, run.resume, run.fork, run.scale),
    *(learning.rollouts, learning.prompts, learning.compare),
    *(status.audit, export.export, init.schema),
    *(admin.runs, admin.exporter, admin.gc),
):
    app.command()(command)
app.command("eval")(check.evaluate)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's text may hold characters that the terminal's locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="hpc-rl")
    except BadInput as error:
        note(error)
        sys.exit(2)
    except (RunError, OSError) as error:
        note(error)
        sys.exit(1)
