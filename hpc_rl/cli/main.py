"""The `hpc-rl` command. Each command imports what it needs when it runs: login nodes are slow."""

import io
import sys

from typer import Typer

from hpc_rl.cli import (
    admin,
    evaluating,
    reading,
    settling,
    starting,
    steering,
    submitting,
    watching,
)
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
    *(settling.init, settling.doctor, starting.check, starting.run, submitting.submit),
    *(steering.wait, reading.status, reading.logs, watching.top, watching.report, watching.wandb),
    *(steering.cancel, starting.resume, steering.scale),
    *(reading.audit, reading.rollouts, steering.export, settling.schema),
    *(admin.runs, admin.exporter, admin.gc),
):
    app.command()(command)
app.command("eval")(evaluating.evaluate)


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
