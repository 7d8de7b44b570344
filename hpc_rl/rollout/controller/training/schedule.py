"""When a run evaluates, exports, checkpoints, changes and stops, as pure functions."""

import math
from pathlib import Path

from hpc_rl.rollout.controller.job_monitor import MARGIN_SECONDS
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.records import Form, SettingsChanged
from hpc_rl.rundir.state import State
from hpc_rl.spec.job import CheckpointSettings
from hpc_rl.spec.overrides import differences
from hpc_rl.spec.revisions import ROLLOUT_KEYS, among, describe_changes

# A run begins as if it had already died once, after this long.
_ASSUMED_LIFE_SECONDS = 6 * 3600
_SHORTEST_INTERVAL, _FIRST_INTERVAL, _LONGEST_INTERVAL = 120, 900, 3600


def is_last(step: int, state: State, ledger: Ledger) -> bool:
    if step >= state.steps:
        return True
    goal, reward = state.job.trainer.stop_at_reward, ledger.metrics.get("reward")
    if ledger.metrics.get("skipped_updates"):
        return False
    return step == ledger.batched and goal is not None and reward is not None and reward >= goal


def evaluation_due(step: int, state: State, ledger: Ledger) -> bool:
    every = state.job.eval.every
    if every == 0 or not state.inputs.eval_items or step <= ledger.last_evaluation:
        return False
    return step == 0 or is_last(step, state, ledger) or bool(every and step % every == 0)


def export_due(step: int, settings: CheckpointSettings) -> bool:
    return bool(settings.export_every and step and step % settings.export_every == 0)


def needs_weights(step: int, state: State, ledger: Ledger) -> bool:
    """Supervised training has no replica that waits for each version."""
    if not state.job.trainer.is_supervised or export_due(step, state.job.checkpoint):
        return True
    return is_last(step, state, ledger) or evaluation_due(step, state, ledger)


def needs_whole_weights(step: int, form: Form, state: State, ledger: Ledger) -> bool:
    """Whether weights of that form are not enough for the step's evaluation or export."""
    if form == "whole":
        return False
    settings = state.job.checkpoint
    if export_due(step, settings) or is_last(step, state, ledger):
        return True
    return evaluation_due(step, state, ledger) and bool(form == "broadcast" or settings.keep_best)


def checkpoint_due(
    step: int, settings: CheckpointSettings, ledger: Ledger, since_last: float
) -> bool:
    """Holds during a replay too, or frequent preemptions would have it replay for ever."""
    return (
        bool(settings.every and step % settings.every == 0)
        or 0 < (settings.interval or 0) <= since_last
        or saves_nothing(ledger)
        # So that a fork replays its parent's steps only once, and a change can be taken back.
        or any(change.step == step for change in ledger.changes[-1:])
    )


def best_interval(ledger: Ledger, usage: Usage) -> float:
    """Young's interval, at which checkpoints and replays together take least time."""
    if not ledger.checkpoints:
        return _FIRST_INTERVAL
    between_deaths = (sum(usage.trainer.values()) + _ASSUMED_LIFE_SECONDS) / (usage.replays + 1)
    best = math.sqrt(2 * ledger.checkpoints[-1].seconds * between_deaths)
    return min(max(best, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)


def settings_change(state: State, ledger: Ledger) -> SettingsChanged | None:
    """The change that the user has made since the last incarnation, and from when it holds."""
    if (revision := len(state.earlier)) <= ledger.revision:
        return None
    old, new = state.revisions[ledger.revision], state.revisions[-1]
    edited = old.edited_in(new)
    remakes = bool(edited or among(differences(old.job, new.job), ROLLOUT_KEYS))
    # A step whose weights were published must give the same ones again. The step after it takes
    # the change even if its batch has been chosen, since the old settings may be why it failed.
    step = max([ledger.trained, *ledger.weights])
    words = [*describe_changes(old.job, new.job), *(f"edited {Path(f).name}" for f in edited)]
    return SettingsChanged(step, revision, ", ".join(words) or "nothing", remakes, remakes)


def saves_nothing(ledger: Ledger) -> bool:
    """Whether several incarnations in a row have died before their first checkpoint."""
    return ledger.unsaved_starts > 3


def out_of_time(time_left: float, step_seconds: float, ledger: Ledger) -> bool:
    """Whether one more step would leave too little for a checkpoint, judging by the last."""
    saving = ledger.checkpoints[-1].seconds if ledger.checkpoints else step_seconds
    return time_left < 1.5 * (step_seconds + saving) + MARGIN_SECONDS
