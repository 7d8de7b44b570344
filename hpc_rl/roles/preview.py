"""What starting a job would submit, with nothing queued or written."""

from hpc_rl.cluster.batch import batch_for
from hpc_rl.cluster.executor import AtLimit, Refused, Request, SchedulerSilent, executor_for
from hpc_rl.cluster.local import here
from hpc_rl.cluster.resources import rollout_slots
from hpc_rl.errors import BadInput
from hpc_rl.roles.intake import check_resources
from hpc_rl.roles.launch import check_startable, new_label, with_executor
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Inputs, State
from hpc_rl.spec.job import Job


def scripts_for(job: Job) -> list[str]:
    state = unsubmitted(with_executor(job, None))
    check_resources(state.job, state.origin)
    executor = executor_for(RunDir(job.run_dir), state)
    return [executor.script(state, each) for each in _first_requests(state, "TRAINER_JOB_ID")]


def try_submitting(job: Job) -> list[str]:
    """When Slurm expects that each job would start."""
    from hpc_rl.cluster.sbatch import try_only

    state, answers = unsubmitted(with_executor(job, "slurm")), []
    if state.job.cluster.executor != "slurm":
        raise BadInput(
            "--test-only asks Slurm's queue. Add cluster.executor=slurm, or use --dry-run."
        )
    check_startable(state.job, state.origin, attached=False)
    for request in _first_requests(state):
        try:
            answers.append(
                f"{request.role}: {try_only(batch_for(RunDir(job.run_dir), state, request))}"
            )
        except SchedulerSilent as error:
            raise BadInput(f"Slurm did not answer: {error}") from None
        except AtLimit as error:
            raise BadInput(f"Slurm would take no more jobs now:\n{error}") from None
        except Refused as error:
            raise BadInput(
                f"Slurm would refuse the {request.role} job:\n{error}\n"
                f"Mend {request.role}.sbatch or cluster.sbatch."
            ) from None
    return answers


def unsubmitted(job: Job) -> State:
    """A state with no inputs, which is enough to write scripts from."""
    return State(job=job, inputs=Inputs(folder=""), steps=0, label=new_label(job), origin=here())


def _first_requests(state: State, *trainer_job: str) -> list[Request]:
    firsts = tuple(slot.index for slot in rollout_slots(state.job))
    replicas = [Request("rollout", firsts, True, trainer_job)] if firsts else []
    return [Request("trainer", by_hand=True), *replicas]
