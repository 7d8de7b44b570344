"""Where a run stands, and why. It only reads."""

import time
from itertools import pairwise
from statistics import mean
from typing import Literal

from msgspec import Struct

from hpc_rl.cluster import plan
from hpc_rl.cluster.executor import LIVE, Elsewhere, SchedulerSilent
from hpc_rl.cluster.local import SLACK_SECONDS, is_elsewhere
from hpc_rl.cluster.reconcile import Reconciler, Survey
from hpc_rl.fs.lines import Line, last_lines
from hpc_rl.monitor.advice import advice
from hpc_rl.monitor.waits import holdup, why_queued
from hpc_rl.monitor.wording import duration
from hpc_rl.rundir.heartbeat import Heartbeat, HostProcess, ReplicaInfo, Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, BadNode, Role, State

RunState = Literal["pending", "running", "interrupted", "completed", "failed", "cancelled"]

# Slurm's states of a job whose processes are frozen.
_SUSPENDED = ("SUSPENDED", "STOPPED")


class JobView(Struct, frozen=True):
    role: Role
    id: str
    state: str
    index: int
    reason: str
    # Seconds until its time limit.
    time_left: float | None


class Status(Struct, frozen=True, kw_only=True):
    name: str
    state: RunState
    step: int
    steps: int
    reward: float | None
    # Seconds of training until the last step, at the latest steps' pace.
    time_left: float | None
    reason: str
    warnings: list[str]
    advice: str
    jobs: list[JobView]
    replicas: list[ReplicaInfo]
    trainer: HostProcess | None
    # The last line of eval.jsonl.
    evaluation: Line | None = None


def status_of(run: RunDir, survey: Survey | None = None) -> Status:
    stored, warnings = run.state.read(), []
    try:
        survey = survey or Reconciler(run).look()
    except Elsewhere:
        survey = Survey(stored, {})
    except SchedulerSilent as error:
        survey = Survey(stored, {})
        if not stored.ending:
            warnings.append(f"Slurm did not answer, so this may be out of date: {error}")
    presence = _live_presence(run, survey)
    state, reason = _standing(survey, presence)
    if is_elsewhere(stored) and state in ("pending", "running"):
        reason += f" It runs on {stored.origin.host}."
    lines, usage = last_lines(run.metrics), run.usage.resolve() or Usage()
    line, pace = lines[-1] if lines else {}, step_seconds(lines)
    if presence and usage.time and presence.address.incarnation == usage.incarnation:
        overdue = holdup(run, stored.job, usage, pace, presence.activity)
        reason = " ".join(filter(None, [reason, overdue]))
        if not is_fresh(usage, stored):
            warnings.append(
                f"The controller has shown no life for {duration(time.time() - usage.time)}, so "
                "this is out of date. Its filesystem has stalled, its job is starting again, or it "
                "hangs and will be replaced."
            )
    if not survey.state.ending:
        warnings += presence.warnings if presence else []
        warnings += [trouble.reason for trouble in survey.state.crash_records]
        warnings += [_avoiding(bad) for bad in survey.state.bad_nodes if bad.until > time.time()]
        warnings += filter(None, [survey.state.refusal, _misses(survey.state)])
    step = line.get("step", 0)
    return Status(
        name=stored.job.name,
        state=state,
        step=step,
        steps=stored.steps,
        reward=line.get("reward"),
        time_left=(stored.steps - step) * pace
        if pace and state in ("pending", "running")
        else None,
        reason=reason,
        warnings=warnings,
        advice=advice(stored, usage.recent, step),
        jobs=_jobs(survey),
        replicas=presence.replicas if presence else [],
        trainer=presence.trainer if presence else None,
        evaluation=next(reversed(last_lines(run.evaluations)), None),
    )


def step_seconds(lines: list[Line]) -> float:
    """With checkpoints and evaluations, but without the longest tenth, which has the restarts."""
    times = [line["time"] for line in lines[-51:] if "time" in line]
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    return float(mean(gaps[: max(1, len(gaps) * 9 // 10)])) if gaps else 0


def is_fresh(usage: Usage, state: State) -> bool:
    return time.time() - usage.time < state.job.cluster.silence_limit + SLACK_SECONDS


def _avoiding(bad: BadNode) -> str:
    until = time.strftime("%H:%M", time.localtime(bad.until))
    return f"New jobs avoid {bad.names} until {until}, if they can run elsewhere. {bad.reason}"


def _misses(state: State) -> str:
    if state.missed < 2:
        return ""
    return (
        f"The trainer and the replicas have missed each other {state.missed} times, and now wait "
        f"{state.idle_limit:g} s. Raise cluster.idle_limit, or use a shorter queue."
    )


def _live_presence(run: RunDir, survey: Survey) -> Heartbeat | None:
    presence, state = run.names.resolve(), survey.state
    if not presence or state.ending:
        return None
    if state.attached:
        return presence if presence.trainer.may_live() else None
    sighting = survey.seen.get(presence.job_id)
    running = sighting.phase == "running" if sighting else presence.job_id in state.jobs
    return presence if running else None


def _standing(survey: Survey, presence: Heartbeat | None) -> tuple[RunState, str]:
    state = survey.state
    if state.ending:
        return state.ending.state, state.ending.reason
    if presence:
        return "running", f"The trainer is {presence.activity}.{_replicas_note(survey, presence)}"
    if state.attached and state.jobs:
        return "pending", "It waits for the program that started it."
    if not (head := plan.head_trainer(state)):
        return "interrupted", "It has no trainer job. `hpc-rl resume` goes on with it."
    if not (sighting := survey.seen.get(head)):
        if is_elsewhere(state):
            return "running", "The trainer is starting."
        return "pending", "The trainer's job has been submitted."
    if sighting.state in _SUSPENDED:
        return "pending", f"The trainer's job {head} is suspended, and goes on when Slurm lets it."
    match sighting.phase:
        case "running":
            return "running", "The trainer is starting."
        case "ending":
            return "pending", f"The trainer's job {head} is ending."
        case "held":
            return "pending", f"The trainer's job is held. `scontrol release {head}` frees it."
    others = sum(s.phase == "running" and s.slot != TRAINER for s in survey.seen.values())
    idle = f" {others} replica(s) wait for it, {state.idle_limit:g} s at most." if others else ""
    return "pending", f"The trainer is queued{why_queued(sighting.reason)}.{idle}"


def _replicas_note(survey: Survey, presence: Heartbeat) -> str:
    if any(replica.version is not None for replica in presence.replicas):
        return ""
    if presence.replicas:
        return " The replicas are starting their engines."
    queued = [s for s in survey.seen.values() if s.slot != TRAINER and s.phase in LIVE[:2]]
    if suspended := sum(sighting.state in _SUSPENDED for sighting in queued):
        return f" No replica is running: {suspended} suspended by Slurm."
    if queued:
        return f" No replica is running: {len(queued)} queued{why_queued(queued[0].reason)}."
    return " No replica has connected yet."


def _jobs(survey: Survey) -> list[JobView]:
    """Those that are alive."""
    seen = sorted(survey.seen.items(), key=lambda item: (len(item[0].split("_")[0]), item[0]))
    shown = [(job_id, s) for job_id, s in seen if s.phase in LIVE]
    shown.sort(key=lambda item: (item[1].slot != TRAINER, item[1].slot.index))
    return [
        JobView(s.slot.role, job_id, s.state, s.slot.index, s.reason, s.time_left)
        for job_id, s in shown
    ]
