"""Checks of a job's functions, model and engine, before it is submitted.

Most import the user's code or `transformers`, so `prepare` calls them in another process.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from hpc_rl.errors import BadInput, closest
from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.agents.parsers import resolve_parser
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.check.services import check_services
from hpc_rl.lm.data.columns import RowRequirements
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.engines.generation import top_k_error
from hpc_rl.lm.envs.environments import Environments
from hpc_rl.lm.model.chat_template import Tools
from hpc_rl.lm.model.files import empty_network
from hpc_rl.lm.model.shape import check_expert_parallel, check_heads, check_sequence_parallel
from hpc_rl.lm.model.vocabulary import Vocabulary
from hpc_rl.lm.rewards import code, gsm8k, math
from hpc_rl.lm.rewards.built_in import expected_number, label_text
from hpc_rl.lm.rewards.functions import TRL_KEYWORDS, VERL_KEYWORDS, RewardFunction, reward_setups
from hpc_rl.lm.rewards.program_tests import tests_in
from hpc_rl.lm.rollout.workflows import resolve_filter, resolve_workflow
from hpc_rl.lm.user_code import resolve_function
from hpc_rl.spec.imports import check_call
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

_FIX_WORKFLOW = "Change the function or rollout.workflow_kwargs."
_FIX_REWARD = "Change the function or rollout.reward_kwargs."


def check_functions(job: Job) -> tuple[RowRequirements, Tools, bool]:
    """Import the job's functions and check their signatures. None is called.

    Returns what they need of each row, the tools, and whether they use the sandbox.
    """
    rollout, uses_sandbox = job.rollout, check_services(job)
    workflow, keywords = resolve_workflow(rollout.workflow), rollout.workflow_kwargs
    subject = f"rollout.workflow {rollout.workflow}"
    check_call(subject, workflow, ["engine", "sample"], keywords, _FIX_WORKFLOW)
    is_plain_function = inspect.isfunction(workflow) and not hasattr(workflow, "__wrapped__")
    if is_plain_function and not inspect.iscoroutinefunction(workflow):
        raise BadInput(f"{subject} must be async. Write async def.")
    if rollout.agent:
        agent = resolve_function("rollout.agent", rollout.agent, {})
        arguments = ["sample", "base_url", "api_key"]
        check_call(f"rollout.agent {rollout.agent}", agent, arguments, keywords, _FIX_WORKFLOW)
    needs = RowRequirements()
    for setup in reward_setups(job).values():
        _check_reward(RewardFunction(setup), needs)
    if rollout.filter:
        subject, function = f"rollout.filter {rollout.filter}", resolve_filter(rollout.filter)
        check_call(subject, function, ["samples"], {}, "Change the function.")
    if rollout.tool_parser:
        resolve_parser(rollout.tool_parser)
    if rollout.env:
        Environments(rollout).check()
    if not rollout.workflow.isidentifier() or rollout.env:
        # The user's own workflow or environment may bring labels and columns that the rows lack.
        needs = RowRequirements(verl_label=needs.verl_label, prompt=not rollout.env)
    return needs, Toolbox(rollout.tools).schemas, uses_sandbox


def _check_reward(reward: RewardFunction, needs: RowRequirements) -> None:
    """Check its signature, and add what it needs of each row to `needs`."""
    name, kwargs = reward.setup.function, reward.setup.kwargs
    if reward.form == "sample":
        check_call(f"rollout.reward {name}", reward.function, ["sample"], kwargs, _FIX_REWARD)
        for built_in, check in ((gsm8k, _has_number), (math, _has_text), (code, tests_in)):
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
            is_variadic = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if each.default is each.empty and not is_variadic and key not in (*given, *kwargs):
                given[key] = None
                needs.columns[key] = name
    check_call(f"rollout.reward {name}", reward.function, [], given | kwargs, _FIX_REWARD)


def _has_number(label: object, _: object) -> None:
    expected_number(label)


def _has_text(label: object, _: object) -> None:
    label_text(label)


def check_interpreter(job: Job) -> None:
    """The interpreter that is to run the engine's server has the engine's package."""
    engine = parse_backend(job.rollout.backend).description
    is_elsewhere = job.rollout.servers or job.cluster.container
    if not engine.package or is_elsewhere:
        return
    python = job.rollout.python or sys.executable
    try:
        probe = subprocess.run(
            [python, "-c", engine.find_package],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
        )
    except OSError as error:
        raise BadInput(f"rollout.python {python} can't be run: {error.strerror}.") from None
    if probe.returncode:
        raise BadInput(
            f"rollout.backend is {job.rollout.backend}, but {python} has no {engine.package}. "
            "Set rollout.python to an interpreter that has it (`make install-gpu` makes one), or "
            f"use the torch engine.\n{probe.stderr.decode(errors='replace')}".rstrip()
        )


def check_network(job: Job, model: Path) -> None:
    """The model's own code builds it, and it has the layers that LoRA is to adapt."""
    from hpc_rl.lm.training.lora import check_targets

    if job.trust_remote_code:
        # This also fills transformers' cache of modules, which ranks would race to write.
        try:
            empty_network(model, trust_remote_code=True)
        except Exception as error:  # The model's own code may raise anything.
            raise BadInput(f"The code of the model in {model} can't build it: {error}") from None
    if job.trainer.lora and job.trainer.lora.targets:
        check_targets(job.trainer.lora, model, job.trust_remote_code)


def check_model(job: Job, config: Any) -> None:
    """The engine can serve this model in the way that the job asks for."""
    rollout = job.rollout
    check_heads(
        config, parse_backend(rollout.backend).tp, f'rollout.backend "{rollout.backend}"', "t"
    )
    check_sequence_parallel(config, job.trainer.sequence_parallel)
    check_expert_parallel(config, job.trainer.expert_parallel)
    if rollout.routing_replay and not getattr(config, "num_experts_per_tok", None):
        raise BadInput(
            f"rollout.routing_replay needs a mixture of experts, but this {config.model_type} "
            "model's config.json has no num_experts_per_tok. Remove it."
        )
    parse_backend(rollout.backend).description.check_model(config)
    if problem := top_k_error(rollout, rollout.sampling):
        raise BadInput(f"rollout.sampling.{problem}")


def check_chat(job: Job, vocabulary: Vocabulary, tools: Tools) -> None:
    """The chat template can show the job's options and tools."""
    assert job.data
    template = PromptRenderer(job.data, vocabulary).template
    if job.rollout.agent and not template.source:
        raise BadInput("rollout.agent needs a chat template. Use an instruction-tuned model.")
    for name in template.options:
        is_unread = name not in template.source
        if is_unread and (meant := closest(name, set(re.findall(r"\w+", template.source)), 0.85)):
            raise BadInput(
                f"data.chat_template_kwargs has {name}, which the template never reads. "
                f"Did you mean {meant}?"
            )
    if tools:
        try:
            ChatFormat(template, job.rollout.tool_parser).try_tools(tools)
        except BadInput as error:
            raise BadInput(f"rollout.tools can't be used with this model. {error}") from None


def context_length(job: Job, config: Any) -> int | None:
    own = parse_backend(job.rollout.backend).description.context_length(job.rollout)
    return own or getattr(config, "max_position_embeddings", None)
