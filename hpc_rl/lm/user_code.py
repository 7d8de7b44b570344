"""Checks of a job's functions. They import the user's code, so call them apart."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.parsers import resolve_parser
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.chat_template import Tools
from hpc_rl.lm.filters import resolve_filter
from hpc_rl.lm.named import resolve
from hpc_rl.lm.rewards import gsm8k, math
from hpc_rl.lm.rewards.answers import label_text
from hpc_rl.lm.rewards.functions import TRL_KEYWORDS, VERL_KEYWORDS, RewardFunction, setups_of
from hpc_rl.lm.rewards.needs import Needs
from hpc_rl.lm.rewards.plain_numbers import expected_number
from hpc_rl.lm.workflows import resolve_workflow
from hpc_rl.spec.job import Job
from hpc_rl.spec.rollout import Rollout

_KEYWORDS_OF = {
    "workflow": "workflow_kwargs",
    "agent": "workflow_kwargs",
    "reward": "reward_kwargs",
}


def import_functions(rollout: Rollout) -> None:
    """Those that run in a replica's own process."""
    resolve_workflow(rollout.workflow)
    if rollout.agent:
        resolve("rollout.agent", rollout.agent, {})
    if rollout.filter:
        resolve_filter(rollout.filter)


def check_functions(job: Job) -> tuple[Needs, Tools]:
    """They import, and take the arguments that they will be given. None is called."""
    rollout = job.rollout
    workflow, keywords = resolve_workflow(rollout.workflow), rollout.workflow_kwargs
    _check_call("workflow", rollout.workflow, workflow, ["engine", "sample"], keywords)
    if not inspect.iscoroutinefunction(workflow) and _is_plain_function(workflow):
        raise BadInput(f"rollout.workflow {rollout.workflow} must be async. Write async def.")
    if rollout.agent:
        agent = resolve("rollout.agent", rollout.agent, {})
        _check_call("agent", rollout.agent, agent, ["sample", "base_url", "api_key"], keywords)
    needs = Needs()
    for setup in setups_of(job).values():
        _check_reward(RewardFunction(setup), needs)
    if rollout.filter:
        _check_call("filter", rollout.filter, resolve_filter(rollout.filter), ["samples"], {})
    if rollout.tool_parser:
        resolve_parser(rollout.tool_parser)
    if not rollout.workflow.isidentifier():
        # A workflow of the user's own may bring labels and columns that the rows lack.
        needs = Needs(verl_label=needs.verl_label)
    return needs, Toolbox(rollout.tools).schemas


def _check_reward(reward: RewardFunction, needs: Needs) -> None:
    """Adds what it needs of each row."""
    name, kwargs = reward.setup.function, reward.setup.kwargs
    if reward.form == "sample":
        _check_call("reward", name, reward.function, ["sample"], kwargs)
        for built_in, check in ((gsm8k, expected_number), (math, label_text)):
            if reward.function is built_in:
                needs.label_checks.append(check)
        return
    parameters = reward.signature.parameters
    offered = VERL_KEYWORDS if reward.form == "verl" else TRL_KEYWORDS
    given = {key: None for key in offered if key in parameters}
    if "ground_truth" in given:
        needs.verl_label = needs.answer_column = True
    if reward.form == "trl":
        needs.prompt_keys, needs.answer_keys = reward.setup.prompt_keys, reward.setup.answer_keys
        for key, each in parameters.items():
            is_required = each.default is each.empty and each.kind not in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            )
            if is_required and key not in (*given, *kwargs):
                given[key] = None
                needs.columns[key] = name
    _check_call("reward", name, reward.function, [], given | kwargs)


def _is_plain_function(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and not hasattr(function, "__wrapped__")


def _check_call(
    role: str,
    name: str,
    function: Callable[..., Any],
    arguments: list[str],
    kwargs: Mapping[str, Any],
) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Compiled functions may have none.
        return
    try:
        signature.bind(*arguments, **kwargs)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{key}=..." for key in kwargs)])
        other_mend = f" or rollout.{_KEYWORDS_OF[role]}" if role in _KEYWORDS_OF else ""
        raise BadInput(
            f"rollout.{role} {name} takes ({', '.join(signature.parameters)}), but is called "
            f"with ({given}): {error}. Change the function{other_mend}."
        ) from None
