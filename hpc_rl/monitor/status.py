"""A run's status: its state and jobs, and why it waits or failed. It only reads."""

import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean
from typing import Literal, get_args

from msgspec import Struct

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors import (
    LIVE_PHASES,
    RUNNING,
    JobStatus,
    RunOnOtherHost,
    SchedulerUnavailable,
)
from hpc_rl.cluster.executors.local import CLOCK_SLACK_SECONDS, is_on_other_host
from hpc_rl.cluster.reconcile import Reconciler, RunSnapshot
from hpc_rl.cluster.resources import replica_count
from hpc_rl.cluster.slurm.commands import array_id
from hpc_rl.cluster.slurm.queue import why_queued
from hpc_rl.fs.lines import Line, last_lines
from hpc_rl.monitor.advice import advice, why_overdue
from hpc_rl.monitor.formatting import duration, number
from hpc_rl.monitor.learning import learning_warnings
from hpc_rl.rundir.heartbeat import Heartbeat, HostProcess, Phase, ReplicaInfo, ServedInfo, Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.public import public_state
from hpc_rl.rundir.state import BadNode, Role, State, served_role

RunState = Literal["pending", "running", "interrupted", "completed", "failed", "cancelled"]
LIVE_STATES = ("pending", "running")


class JobSummary(Struct, frozen=True):
    """One live job, as `status` shows it."""

    # "trainer", "rollout" or "serve".
    role: str
    id: str
    state: str
    index: int
    reason: str
    # Seconds until its time limit.
    time_left: float | None
    # That of a served model.
    name: str = ""


class RunStatus(Struct, frozen=True, kw_only=True):
    """A run at one moment, as `status --json` prints it."""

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
    served: list[ServedInfo] = []
    # What the run has last done about its own size, and why.
    sizing: str = ""


def status_of(run: RunDir, snapshot: RunSnapshot | None = None) -> RunStatus:
    stored, warnings = run.state.read(), []
    try:
        snapshot = snapshot or Reconciler(run).take_snapshot()
    except SchedulerUnavailable as error:
        snapshot = RunSnapshot(stored, {})
        if not (stored.ending or run.is_public or isinstance(error, RunOnOtherHost)):
            warnings.append(f"Slurm did not answer, so this may be out of date: {error}")
    if run.is_public:
        snapshot = snapshot._replace(state=public_state(snapshot.state))
    heartbeat = _live_heartbeat(run, snapshot)
    state, reason = _state_and_reason(snapshot, heartbeat)
    if is_on_other_host(stored) and state in LIVE_STATES:
        reason += f" It runs on {stored.origin.host}."
    lines, usage = last_lines(run.metrics), run.usage.resolve() or Usage()
    line, step_s = lines[-1] if lines else {}, step_seconds(lines)
    warnings[:0] = learning_warnings(run, stored, lines)
    if heartbeat and usage.time and heartbeat.address.incarnation == usage.incarnation:
        overdue = why_overdue(run, stored.job, usage, step_s, heartbeat.activity)
        reason = " ".join(filter(None, [reason, overdue]))
        if not is_fresh(usage, stored):
            warnings.append(
                f"The controller has been silent for {duration(time.time() - usage.time)}, so "
                "this is out of date. Its filesystem has stalled, its job is starting again, or it "
                "hangs and will be replaced."
            )
    if not snapshot.state.ending:
        warnings += heartbeat.warnings if heartbeat else []
        warnings += [record.reason for record in snapshot.state.crash_records]
        warnings += [
            _bad_node_warning(bad) for bad in snapshot.state.bad_nodes if bad.until > time.time()
        ]
        warnings += filter(None, [snapshot.state.refusal, _missed_warning(snapshot.state)])
    step = line.get("step", 0)
    return RunStatus(
        name=stored.job.name,
        state=state,
        step=step,
        steps=stored.steps,
        reward=line.get("reward"),
        time_left=(stored.steps - step) * step_s if step_s and state in LIVE_STATES else None,
        reason=reason,
        warnings=warnings,
        advice=advice(stored, usage.recent, step),
        jobs=_jobs(snapshot),
        replicas=heartbeat.replicas if heartbeat else [],
        trainer=heartbeat.trainer if heartbeat else None,
        evaluation=next(reversed(last_lines(run.evaluations)), None),
        served=heartbeat.served if heartbeat else [],
        sizing=_sizing_note(snapshot.state),
    )


def step_seconds(lines: list[Line]) -> float:
    """The usual time between steps. The longest tenth, which has the restarts, is left out."""
    times = [line["time"] for line in lines[-51:] if "time" in line]
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    return float(mean(gaps[: max(1, len(gaps) * 9 // 10)])) if gaps else 0


def is_fresh(usage: Usage, state: State) -> bool:
    return time.time() - usage.time < state.job.cluster.silence_limit + CLOCK_SLACK_SECONDS


def _sizing_note(state: State) -> str:
    notes = [state.scaling_note]
    if state.scaled_by_hand:
        notes.append("`hpc-rl scale` overrides rollout.autoscale, until `hpc-rl scale RUN auto`.")
    if state.larger_trainer and not state.ending:
        notes.append(f"A job of {state.larger_trainer} or more nodes is to take over the training.")
    return " ".join(filter(None, notes))


def _bad_node_warning(bad: BadNode) -> str:
    until = time.strftime("%H:%M", time.localtime(bad.until))
    return f"New jobs avoid {bad.names} until {until}, if they can run elsewhere. {bad.reason}"


def _missed_warning(state: State) -> str:
    if state.missed < 2:
        return ""
    return (
        f"The trainer and the replicas have missed each other {state.missed} times, and now wait "
        f"{state.idle_limit:g} s. Raise cluster.idle_limit, or use a shorter queue."
    )


def _live_heartbeat(run: RunDir, snapshot: RunSnapshot) -> Heartbeat | None:
    heartbeat, state = run.heartbeat.resolve(), snapshot.state
    if not heartbeat or state.ending:
        return None
    if state.attached:
        return heartbeat if heartbeat.trainer.may_live() else None
    job = snapshot.seen.get(heartbeat.job_id)
    running = job.phase == "running" if job else heartbeat.job_id in state.jobs
    return heartbeat if running else None


def _state_and_reason(snapshot: RunSnapshot, heartbeat: Heartbeat | None) -> tuple[RunState, str]:
    state = snapshot.state
    if state.ending:
        return state.ending.state, state.ending.reason
    if heartbeat:
        notes = _replicas_note(snapshot, heartbeat) + "".join(_served_notes(snapshot, heartbeat))
        return "running", f"The trainer is {heartbeat.activity}.{notes}"
    if state.attached and state.jobs:
        return "pending", "It waits for the program that started it."
    if not (trainer := plan.current_trainer(state)):
        return "interrupted", "It has no trainer job. `hpc-rl resume` continues it."
    if not (job := snapshot.seen.get(trainer)):
        if is_on_other_host(state):
            return "running", "The trainer is starting."
        return "pending", "The trainer's job has been submitted."
    if job.suspended:
        return (
            "pending",
            f"The trainer's job {trainer} is suspended, and goes on when Slurm lets it.",
        )
    match job.phase:
        case "running":
            return "running", "The trainer is starting."
        case "ending":
            return "pending", f"The trainer's job {trainer} is ending."
        case "held":
            return "pending", f"The trainer's job is held. `scontrol release {trainer}` frees it."
    others = sum(s.phase == "running" and s.slot.role != "trainer" for s in snapshot.seen.values())
    idle = f" {others} replica(s) wait for it, {state.idle_limit:g} s at most." if others else ""
    return "pending", f"The trainer is queued{why_queued(job.reason)}.{idle}"


def _replicas_note(snapshot: RunSnapshot, heartbeat: Heartbeat) -> str:
    is_serving = any(replica.version is not None for replica in heartbeat.replicas)
    if is_serving or not replica_count(snapshot.state.job):
        return ""
    if heartbeat.replicas:
        return " The replicas are starting their engines."
    queued = _queued(snapshot, "rollout")
    if suspended := sum(job.suspended for job in queued):
        return f" No replica is running: {suspended} suspended by Slurm."
    if queued:
        return f" No replica is running: {len(queued)} queued{why_queued(queued[0].reason)}."
    return " No replica has connected yet."


def _served_notes(snapshot: RunSnapshot, heartbeat: Heartbeat) -> Iterator[str]:
    for name in snapshot.state.job.serve:
        if not any(each.name == name and each.ready for each in heartbeat.served):
            queued = _queued(snapshot, served_role(name))
            state = f"queued{why_queued(queued[0].reason)}" if queued else "starting"
            if not any(slot.role == served_role(name) for slot in snapshot.state.jobs.values()):
                state = "without a job"
            yield f" The served model {name} is {state}, and calls to it wait."


def _queued(snapshot: RunSnapshot, role: Role) -> list[JobStatus]:
    jobs = snapshot.seen.values()
    return [job for job in jobs if job.slot.role == role and job.phase in ("queued", "held")]


def _jobs(snapshot: RunSnapshot) -> list[JobSummary]:
    """The live jobs, the trainer's first."""
    seen = sorted(snapshot.seen.items(), key=lambda item: (len(array_id(item[0])), item[0]))
    shown = [(job_id, s) for job_id, s in seen if s.phase in LIVE_PHASES]
    shown.sort(
        key=lambda item: (item[1].slot.role != "trainer", item[1].slot.role, item[1].slot.index)
    )
    jobs = []
    for job_id, s in shown:
        role, _, name = s.slot.role.partition(".")
        jobs.append(JobSummary(role, job_id, s.state, s.slot.index, s.reason, s.time_left, name))
    return jobs


def headline(status: RunStatus) -> str:
    parts = [f"{status.state} at step {status.step} of {status.steps}"]
    if status.reward is not None:
        parts.append(f"reward {number(status.reward)}")
    if status.time_left:
        parts.append(f"about {duration(status.time_left)} of training left")
    return ", ".join(parts)


def job_rows(status: RunStatus) -> list[list[str]]:
    """The table of jobs, with a header. A replica with no job of its own has a row too."""
    rows = [["PART", "JOB", "STATE", "LIMIT IN", "HOST", "VERSION", "TASKS"]]
    replicas = {replica.index: replica for replica in status.replicas}
    for position, job in enumerate(status.jobs):
        if job.role == "rollout":
            replica = replicas.pop(job.index, None) if job.state == RUNNING else None
            rows.append([f"replica {job.index}", *_job_cells(job), *_replica_cells(replica)])
        elif job.name:
            hosts = [s.host for s in status.served if (s.name, s.index) == (job.name, job.index)]
            host = hosts[0] if hosts and job.state == RUNNING else ""
            rows.append([f"{job.name} {job.index}", *_job_cells(job), host, "", ""])
        elif job.index:
            rows.append(["other trainer", *_job_cells(job), "", "", ""])
        elif position:
            rows.append(["successor", *_job_cells(job), "", "", ""])
        else:
            host = status.trainer.host if status.trainer else ""
            rows.append(["trainer", *_job_cells(job), host, "", ""])
    for index, replica in replicas.items():
        rows.append([f"replica {index}", "", "", "", *_replica_cells(replica)])
    return rows


def shares(seconds: dict[Phase, float]) -> dict[Phase, float]:
    """Each phase's share of the time, in the order of `Phase`. Tiny shares are left out."""
    total = sum(seconds.values())
    phases = (phase for phase in get_args(Phase) if seconds.get(phase, 0) > total / 200)
    return {phase: seconds[phase] / total for phase in phases}


def _job_cells(job: JobSummary) -> list[str]:
    state = f"{job.state} ({job.reason})" if job.reason else job.state
    has_clock = job.time_left is not None and job.state == RUNNING
    return [job.id, state, duration(job.time_left or 0) if has_clock else ""]


def _replica_cells(replica: ReplicaInfo | None) -> list[str]:
    return [replica.host, number(replica.version), str(replica.running)] if replica else [""] * 3
