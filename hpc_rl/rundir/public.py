"""What other users, the report and outside services may learn of a run.

An error's text may quote a setting, the environment or the user's code, so only its type is told.
"""

import re

from msgspec.structs import replace

from hpc_rl.fs.lines import Line
from hpc_rl.rundir.state import CrashRecord, ExitReason, State
from hpc_rl.spec.public import without_private_settings

_EXCEPTION = re.compile(r"^((?:\w+\.)*\w*(?:Error|Exception))(?::|$)", re.MULTILINE)
_WITHHELD = "Only the run's owner can read the details, with `hpc-rl status` or `hpc-rl logs`."
# The texts of an event that hpc-rl words itself. Any other is taken for an error's.
_PUBLIC_DETAILS = {"event", "job", "host", "nodes", "folder", "activity", "task", "files"}
_PUBLIC_REASONS = {
    *("preempted", "stopping", "replica_lost", "replica_left"),
    *("checkpoint_damaged", "logprob_gap_high", "update_skipped"),
}


def public_error(text: str) -> str:
    return ": ".join([*_EXCEPTION.findall(text)[-1:], _WITHHELD]) if text else ""


def public_state(state: State) -> State:
    ending = state.ending
    if ending and ending.state == "failed":
        ending = replace(ending, reason=public_error(ending.reason))
    return replace(
        state,
        job=without_private_settings(state.job),
        ending=ending,
        crash_records=[_public_crash_record(each) for each in state.crash_records],
        bad_nodes=[replace(each, reason=public_error(each.reason)) for each in state.bad_nodes],
        refusal=state.refusal and f"Slurm refused a job. {_WITHHELD}",
    )


def public_exit_reason(farewell: ExitReason) -> ExitReason:
    is_error = farewell.cause in ("crash", "gave up")
    return replace(farewell, reason=public_error(farewell.reason)) if is_error else farewell


def public_event(event: Line) -> Line:
    has_own_reason = str(event.get("event")) in _PUBLIC_REASONS
    shown = _PUBLIC_DETAILS | {"reason"} if has_own_reason else _PUBLIC_DETAILS
    return {
        name: value
        if name in shown or isinstance(value, int | float | None)
        else public_error(str(value))
        for name, value in event.items()
    }


def _public_crash_record(trouble: CrashRecord) -> CrashRecord:
    if trouble.final == "cancelled":
        return trouble
    lead = f"{str(trouble.slot).capitalize()} has failed:"
    return replace(trouble, reason=f"{lead}\n{public_error(trouble.reason)}")
