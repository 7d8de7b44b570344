"""The parts of a run's state and events that other users and outside services may see.

An error's text may quote a setting, the environment or the user's code, so only its type is shown.
"""

import re

from msgspec.structs import replace

from hpc_rl.fs.lines import Line
from hpc_rl.rundir.state import CrashRecord, ExitReason, State
from hpc_rl.spec.public import without_private_settings

_EXCEPTION = re.compile(r"^((?:\w+\.)*\w*(?:Error|Exception))(?::|$)", re.MULTILINE)
_WITHHELD = "Only the run's owner can read the details, with `hpc-rl status` or `hpc-rl logs`."
# The text fields of an event that hpc-rl words itself. Any other is treated as an error's text.
_PUBLIC_DETAILS = {
    *("event", "job", "host", "nodes", "folder", "activity", "task", "files", "model", "changes"),
}
_EVENTS_WITH_PUBLIC_REASON = {
    *("preempted", "stopping", "replica_lost", "replica_left", "served_lost", "served_left"),
    *("checkpoint_damaged", "logprob_gap_high", "update_skipped", "scaled"),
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
        earlier=[replace(each, job=without_private_settings(each.job)) for each in state.earlier],
        ending=ending,
        crash_records=[_public_crash_record(each) for each in state.crash_records],
        bad_nodes=[replace(each, reason=public_error(each.reason)) for each in state.bad_nodes],
        refusal=state.refusal and f"Slurm refused a job. {_WITHHELD}",
    )


def public_exit_reason(exit_reason: ExitReason) -> ExitReason:
    is_error = exit_reason.cause in ("crash", "gave up")
    return (
        replace(exit_reason, reason=public_error(exit_reason.reason)) if is_error else exit_reason
    )


def public_event(event: Line) -> Line:
    has_own_reason = str(event.get("event")) in _EVENTS_WITH_PUBLIC_REASON
    shown = _PUBLIC_DETAILS | {"reason"} if has_own_reason else _PUBLIC_DETAILS
    return {
        name: value
        if name in shown or isinstance(value, int | float | None)
        else public_error(str(value))
        for name, value in event.items()
    }


def _public_crash_record(record: CrashRecord) -> CrashRecord:
    if record.final == "cancelled":
        return record
    lead = f"{str(record.slot).capitalize()} has failed:"
    return replace(record, reason=f"{lead}\n{public_error(record.reason)}")
