"""Faults of the user's code that show before a run is submitted."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.rollout.actor import ContractError


@contextlib.contextmanager
def as_bad_input(problem: str) -> Iterator[None]:
    """What the user's code raises is shown after `problem`, with none of our frames."""
    try:
        yield
    except BadInput:
        raise
    except ContractError as error:
        raise BadInput(str(error)) from None
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (str(Path(__file__).parents[1]), contextlib.__file__)
        report.stack[:] = [each for each in report.stack if not each.filename.startswith(ours)]
        raise BadInput(f"{problem}\n{''.join(report.format(chain=False)).rstrip()}") from None
