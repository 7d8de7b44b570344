"""When a run checkpoints, evaluates, stops and is done, as pure functions."""

from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.state import State
from hpc_rl.spec.job import Job

# For exiting, and for the scheduler's clock against ours.
_MARGIN_SECONDS = 10


def is_last(step: int, state: State, ledger: Ledger) -> bool:
    if step >= state.steps:
        return True
    goal, reward = state.job.trainer.stop_at_reward, ledger.figures.get("reward")
    if ledger.figures.get("skipped_updates"):
        return False
    return step == ledger.batched and goal is not None and reward is not None and reward >= goal


def evaluation_due(step: int, state: State, ledger: Ledger) -> bool:
    every = state.job.eval.every
    if every == 0 or not state.inputs.eval_items or step <= ledger.last_evaluation:
        return False
    return step == 0 or is_last(step, state, ledger) or bool(every and step % every == 0)


def export_due(step: int, state: State) -> bool:
    every = state.job.checkpoint.export_every
    return bool(every and step and step % every == 0)


def takes_turns(job: Job) -> bool:
    """Whether the engines and the trainer have the same GPUs, one after the other."""
    return job.cluster.layout == "colocated" and job.family == "lm"


def width_of(job: Job) -> int | None:
    """A control replica plays one fragment at a time. A second would wait while others idle."""
    return 1 if job.family == "control" else None


def is_unsaved(step: int, ledger: Ledger) -> bool:
    return step > (ledger.checkpoints[-1].step if ledger.checkpoints else 0)


def checkpoint_due(step: int, state: State, ledger: Ledger, since_last: float) -> bool:
    """Holds during a replay too, or frequent preemptions would have it replay for ever."""
    settings = state.job.checkpoint
    return (
        bool(settings.every and step % settings.every == 0)
        or 0 < settings.interval <= since_last
        or saves_nothing(ledger)
    )


def saves_nothing(ledger: Ledger) -> bool:
    """Several incarnations in a row have died before their first checkpoint."""
    return ledger.unsaved_starts > 3


def out_of_time(time_left: float, step_seconds: float, ledger: Ledger) -> bool:
    """Whether one more step would leave too little for a checkpoint, judging by the last."""
    saving = ledger.checkpoints[-1].seconds if ledger.checkpoints else step_seconds
    return time_left < 1.5 * (step_seconds + saving) + _MARGIN_SECONDS


def must_retire(time_left: float, longest_task: float, span: float) -> bool:
    """Whether a replica should take no more tasks. It works for at least half of its `span`."""
    return time_left < min(1.5 * longest_task + _MARGIN_SECONDS, span / 2)
