"""Where a run stands, and why. It only reads."""

import time
from itertools import pairwise
from statistics import mean
from typing import Literal, get_args

from msgspec import Struct

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors.base import LIVE_PHASES, RunOnOtherHost, SchedulerUnavailable
from hpc_rl.cluster.executors.local import CLOCK_SLACK_SECONDS, is_on_other_host
from hpc_rl.cluster.reconcile import Reconciler, RunSnapshot
from hpc_rl.fs.lines import Line, last_lines
from hpc_rl.monitor.advice import advice, why_overdue, why_queued
from hpc_rl.monitor.formatting import duration, number
from hpc_rl.rundir.heartbeat import Heartbeat, HostProcess, Phase, ReplicaInfo, Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, BadNode, Role, State

RunState = Literal["pending", "running", "interrupted", "completed", "failed", "cancelled"]

# Slurm's states of a job whose processes are frozen.
_SUSPENDED = ("SUSPENDED", "STOPPED")


class JobSummary(Struct, frozen=True):
    role: Role
    id: str
    state: str
    index: int
    reason: str
    # Seconds until its time limit.
    time_left: float | None


class RunStatus(Struct, frozen=True, kw_only=True):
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
    jobs: list[JobSummary]
    replicas: list[ReplicaInfo]
    trainer: HostProcess | None
    # The last line of eval.jsonl.
    evaluation: Line | None = None


def status_of(run: RunDir, survey: RunSnapshot | None = None) -> RunStatus:
    stored, warnings = run.state.read(), []
    try:
        survey = survey or Reconciler(run).take_snapshot()
    except RunOnOtherHost:
        survey = RunSnapshot(stored, {})
    except SchedulerUnavailable as error:
        survey = RunSnapshot(stored, {})
        if not stored.ending:
            warnings.append(f"Slurm did not answer, so this may be out of date: {error}")
    presence = _live_presence(run, survey)
    state, reason = _state_and_reason(survey, presence)
    if is_on_other_host(stored) and state in ("pending", "running"):
        reason += f" It runs on {stored.origin.host}."
    lines, usage = last_lines(run.metrics), run.usage.resolve() or Usage()
    line, pace = lines[-1] if lines else {}, step_seconds(lines)
    if presence and usage.time and presence.address.incarnation == usage.incarnation:
        overdue = why_overdue(run, stored.job, usage, pace, presence.activity)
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
    return RunStatus(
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
    return time.time() - usage.time < state.job.cluster.silence_limit + CLOCK_SLACK_SECONDS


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


def _live_presence(run: RunDir, survey: RunSnapshot) -> Heartbeat | None:
    presence, state = run.names.resolve(), survey.state
    if not presence or state.ending:
        return None
    if state.attached:
        return presence if presence.trainer.may_live() else None
    sighting = survey.seen.get(presence.job_id)
    running = sighting.phase == "running" if sighting else presence.job_id in state.jobs
    return presence if running else None


def _state_and_reason(survey: RunSnapshot, presence: Heartbeat | None) -> tuple[RunState, str]:
    state = survey.state
    if state.ending:
        return state.ending.state, state.ending.reason
    if presence:
        return "running", f"The trainer is {presence.activity}.{_replicas_note(survey, presence)}"
    if state.attached and state.jobs:
        return "pending", "It waits for the program that started it."
    if not (head := plan.current_trainer(state)):
        return "interrupted", "It has no trainer job. `hpc-rl resume` goes on with it."
    if not (sighting := survey.seen.get(head)):
        if is_on_other_host(state):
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


def _replicas_note(survey: RunSnapshot, presence: Heartbeat) -> str:
    if any(replica.version is not None for replica in presence.replicas):
        return ""
    if presence.replicas:
        return " The replicas are starting their engines."
    queued = [s for s in survey.seen.values() if s.slot != TRAINER and s.phase in LIVE_PHASES[:2]]
    if suspended := sum(sighting.state in _SUSPENDED for sighting in queued):
        return f" No replica is running: {suspended} suspended by Slurm."
    if queued:
        return f" No replica is running: {len(queued)} queued{why_queued(queued[0].reason)}."
    return " No replica has connected yet."


def _jobs(survey: RunSnapshot) -> list[JobSummary]:
    """Those that are alive."""
    seen = sorted(survey.seen.items(), key=lambda item: (len(item[0].split("_")[0]), item[0]))
    shown = [(job_id, s) for job_id, s in seen if s.phase in LIVE_PHASES]
    shown.sort(key=lambda item: (item[1].slot != TRAINER, item[1].slot.index))
    return [
        JobSummary(s.slot.role, job_id, s.state, s.slot.index, s.reason, s.time_left)
        for job_id, s in shown
    ]


# MERGED: A run's status and usage in the words and rows that `status`, `top` and `report` share.


def headline(status: RunStatus) -> str:
    parts = [f"{status.state} at step {status.step} of {status.steps}"]
    if status.reward is not None:
        parts.append(f"reward {number(status.reward)}")
    if status.time_left:
        parts.append(f"about {duration(status.time_left)} of training left")
    return ", ".join(parts)


def job_rows(status: RunStatus) -> list[list[str]]:
    """With a header. A replica that has no job of its own to show still has a row."""
    rows = [["PART", "JOB", "STATE", "LIMIT IN", "HOST", "VERSION", "TASKS"]]
    replicas = {replica.index: replica for replica in status.replicas}
    for position, job in enumerate(status.jobs):
        if job.role == "rollout":
            replica = replicas.pop(job.index, None) if job.state == "RUNNING" else None
            rows.append([f"replica {job.index}", *_job_cells(job), *_replica_cells(replica)])
        elif position:
            rows.append(["successor", *_job_cells(job), "", "", ""])
        else:
            host = status.trainer.host if status.trainer else ""
            rows.append(["trainer", *_job_cells(job), host, "", ""])
    for index, replica in replicas.items():
        rows.append([f"replica {index}", "", "", "", *_replica_cells(replica)])
    return rows


def shares(seconds: dict[Phase, float]) -> dict[Phase, float]:
    """In the order of `Phase`, without those that round to nothing."""
    total = sum(seconds.values())
    phases = (phase for phase in get_args(Phase) if seconds.get(phase, 0) > total / 200)
    return {phase: seconds[phase] / total for phase in phases}


def _job_cells(job: JobSummary) -> list[str]:
    state = f"{job.state} ({job.reason})" if job.reason else job.state
    has_clock = job.time_left is not None and job.state == "RUNNING"
    return [job.id, state, duration(job.time_left or 0) if has_clock else ""]


def _replica_cells(replica: ReplicaInfo | None) -> list[str]:
    return [replica.host, number(replica.version), str(replica.running)] if replica else [""] * 3
