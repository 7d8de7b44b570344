"""What `hpc-rl submit` would queue, and when Slurm would start it. Nothing is queued or written."""

from itertools import groupby

from msgspec.structs import replace

from hpc_rl.cluster import executors
from hpc_rl.cluster.executors import JobRequest
from hpc_rl.cluster.reconcile import executor_for
from hpc_rl.cluster.resources import rollout_slots, served_slots
from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.errors import BadInput
from hpc_rl.launch.estimates import least_trainer_ranks
from hpc_rl.launch.inputs import check_resources
from hpc_rl.launch.lifecycle import check_startable, unsubmitted_state, with_executor
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Inputs, State
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import within_autoscale


def scripts_for(job: Job) -> list[str]:
    state = _state_of(with_executor(job, None))
    check_resources(state.job, state.origin)
    executor = executor_for(RunDir(job.run_dir), state)
    return [executor.script(state, each) for each in _first_requests(state, "TRAINER_JOB_ID")]


def forecast_starts(job: Job) -> list[str]:
    """When Slurm expects that each job would start."""
    state, answers = _state_of(with_executor(job, "slurm")), []
    if state.job.cluster.executor != "slurm":
        raise BadInput(
            "--test-only asks Slurm's queue. Add cluster.executor=slurm, or use --dry-run."
        )
    check_startable(state.job, state.origin, attached=False)
    slurm = SlurmExecutor(RunDir(job.run_dir))
    for request in _first_requests(state):
        try:
            answers.append(f"{request.role}: {slurm.forecast_start(state, request)}")
        except executors.SchedulerUnavailable as error:
            raise BadInput(f"Slurm did not answer: {error}") from None
        except executors.JobLimitReached as error:
            raise BadInput(f"Slurm would take no more jobs now:\n{error}") from None
        except executors.JobRefused as error:
            raise BadInput(
                f"Slurm would refuse the {request.role} job:\n{error}\n"
                f"Fix {request.role}.sbatch or cluster.sbatch."
            ) from None
    return answers


def _state_of(job: Job) -> State:
    inputs = Inputs(folder="", least_trainer_ranks=least_trainer_ranks(job))
    return replace(unsubmitted_state(within_autoscale(job)), inputs=inputs)


def _first_requests(state: State, *trainer_job: str) -> list[JobRequest]:
    slots = groupby([*rollout_slots(state.job), *served_slots(state.job)], lambda slot: slot.role)
    replicas = [
        JobRequest(role, tuple(slot.index for slot in own), True, trainer_job)
        for role, own in slots
    ]
    return [JobRequest("trainer", by_hand=True), *replicas]
