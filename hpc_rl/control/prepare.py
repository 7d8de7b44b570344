"""Checking a control job before it is queued."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from hpc_rl.control.description import Description
from hpc_rl.control.environment import Environment, make_environment, spaces_of
from hpc_rl.errors import BadInput
from hpc_rl.rundir.inputs import Inputs
from hpc_rl.spec.control import Env
from hpc_rl.spec.job import Job


def prepare(job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
    """Leaves each module's description in `folder`, so that the trainer makes no environment."""
    assert job.env
    name = _only_module(job)
    with _started(job.env, job.seed) as environment:
        spaces = spaces_of(environment)
    (folder / name).mkdir(parents=True, exist_ok=True)
    Description(spaces=spaces, hidden=job.modules[name].hidden).save(folder / name)
    kind = "continuous" if spaces.continuous else "discrete"
    show(f"{job.env.id}: {spaces.observations} inputs, {spaces.actions} {kind} actions")
    return Inputs(
        folder=str(folder),
        eval_items=job.eval.episodes,
        fingerprints={"env.id": msgspec.json.encode(spaces).decode()},
    )


def try_out(job: Job, show: Callable[[str], None]) -> None:
    """Act at random, for one episode or one fragment."""
    assert job.env
    with _started(job.env, job.seed) as environment:
        environment.action_space.seed(job.seed)
        rewards: list[float] = []
        ended = False
        while not ended and len(rewards) < job.env.fragment_steps:
            _, reward, terminated, truncated, _ = environment.step(
                environment.action_space.sample()
            )
            rewards.append(float(reward))
            ended = terminated or truncated
    show(f"{len(rewards)} random steps earn a reward of {sum(rewards):g}.")


def _only_module(job: Job) -> str:
    if len(job.modules) != 1:
        raise BadInput(
            f"modules names {', '.join(job.modules) or 'nothing'}, but an environment with one "
            "agent trains one module. Name exactly one."
        )
    (name,) = job.modules
    if not name.replace("-", "_").isidentifier():
        raise BadInput(
            f'modules: "{name}" can\'t name a folder of weights. '
            "Begin with a letter, and use only letters, digits, _ and -."
        )
    return name


@contextmanager
def _started(settings: Env, seed: int) -> Iterator[Environment]:
    try:
        with closing(make_environment(settings)) as environment:
            spaces_of(environment)
            environment.reset(seed=seed)
            yield environment
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parents[1])
        report.stack[:] = [each for each in report.stack if not each.filename.startswith(ours)]
        raise BadInput(
            f"Can't start the environment {settings.id}. Check env.id and env.kwargs.\n"
            + "".join(report.format(chain=False)).rstrip()
        ) from None
