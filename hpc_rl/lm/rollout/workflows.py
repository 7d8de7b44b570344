"""The built-in workflows, which turn a prompt into a rollout, and the built-in filter."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from hpc_rl.lm.agents.chat_format import calls_in
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tools import ToolError
from hpc_rl.lm.model.chat_template import Message
from hpc_rl.lm.rewards.scores import score_of
from hpc_rl.lm.rollout.workflow_engine import WorkflowEngine
from hpc_rl.lm.rollout.workflow_rules import RuleError
from hpc_rl.lm.sample import Sample, Status
from hpc_rl.lm.user_code import call_off_loop, resolve_function

Workflow = Callable[..., Awaitable[Sample | list[Sample] | None]]
Filter = Callable[[list[Sample]], Any]

# What OpenAI's Agents SDK raises if the model takes too many turns, or calls an unknown tool.
_ERRORS_OF_THE_MODEL = (
    "agents.exceptions.MaxTurnsExceeded",
    "agents.exceptions.ModelBehaviorError",
)


async def rlvr(engine: WorkflowEngine, sample: Sample) -> Sample:
    """One turn, which the job's reward then verifies."""
    return await engine.generate(sample)


async def tools(engine: WorkflowEngine, sample: Sample, max_turns: int = 8) -> Sample:
    """The model calls `rollout.tools` until it replies without a call."""
    conversation = engine.conversation(sample, tools=engine.toolbox.schemas)
    for turn in range(1, max_turns + 1):
        message, parse_error = await conversation.reply()
        if not parse_error and "tool_calls" not in message:
            break
        if turn == max_turns:
            sample.status = Status.TRUNCATED
            break
        if parse_error:
            engine.record("tool_error_rate", 1)
            results = [{"role": "user", "content": f"Error: {parse_error}"}]
        else:
            results = await _tool_results(engine, message)
        if not conversation.add(*results):
            break
    engine.record("turns", turn)
    return sample


async def agent(engine: WorkflowEngine, sample: Sample, **keywords: Any) -> list[Sample]:
    """`rollout.agent` calls the endpoint. All its conversations get the reward of the outcome."""
    name = engine.settings.agent
    if not name:
        raise RuleError("it needs the job's rollout.agent")
    outcome = None
    async with engine.endpoint() as session:
        try:
            outcome = await call_off_loop(
                resolve_function("rollout.agent", name, {}),
                copy.deepcopy(sample),
                session.base_url,
                session.api_key,
                **keywords,
            )
        except Exception as error:
            # A retry would favour short rollouts, so score this one as far as it got.
            name_of_error = f"{type(error).__module__}.{type(error).__name__}"
            is_models = name_of_error in _ERRORS_OF_THE_MODEL and engine.settings.reward
            if not (session.exhausted or is_models) or not session.samples:
                raise
            session.samples[-1].status = Status.TRUNCATED
    if not session.samples:
        raise RuleError(f"rollout.agent {name} must call the base_url that it is given")
    *others, last = session.samples
    if isinstance(outcome, str):
        # Text other than the last reply is the agent's own answer, even if that reply had none.
        last.only_reasoning &= outcome.strip() in last.response
        last.response = outcome
    elif outcome is not None:
        _take_as_reward(last, outcome, name)
    await engine.score(last)
    for other in others:
        other.reward, other.reward_parts = last.reward, dict(last.reward_parts)
    return session.samples


async def env(engine: WorkflowEngine, sample: Sample, max_turns: int = 50) -> Sample:
    """Each reply is an action in `rollout.env`, and each observation the user's next message."""
    if not engine.environments:
        raise RuleError("it needs the job's rollout.env")
    async with aclosing(engine.environments.episode()) as episode:
        observation = await episode.reset(engine.task_seed, sample)
        if not (observation or sample.prompt):
            raise RuleError("reset() must return a first observation, since the task has no prompt")
        opening = engine.opening_with(observation, sample) if observation else ()
        conversation = engine.conversation(sample, opening)
        sample.prompt = sample.prompt or observation
        while True:
            await conversation.reply()
            step = await episode.step(sample.answer)
            sample.add_reward(step.reward)
            if step.terminated:
                break
            message = {"role": "user", "content": step.observation}
            if step.truncated or episode.turn == max_turns or not conversation.add(message):
                sample.status = Status.TRUNCATED
                break
    engine.record("turns", episode.turn)
    return sample


async def _tool_results(engine: WorkflowEngine, message: Message) -> list[Message]:
    calls = calls_in(message)
    outputs = await asyncio.gather(*(_tool_output(engine, call) for call in calls))
    return [
        {"role": "tool", "tool_call_id": listed["id"], "name": call.name, "content": output}
        for listed, call, output in zip(message["tool_calls"], calls, outputs, strict=True)
    ]


async def _tool_output(engine: WorkflowEngine, call: ToolCall) -> str:
    try:
        output = await engine.toolbox.call(call)
    except ToolError as error:
        engine.record("tool_error_rate", 1)
        return f"Error: {error}"
    engine.record("tool_error_rate", 0)
    return output


def _take_as_reward(sample: Sample, outcome: object, name: str) -> None:
    try:
        score_of(outcome).assign_to(sample)
    except ValueError as error:
        if isinstance(outcome, float | dict):
            raise
        raise RuleError(
            f"rollout.agent {name} must return its answer as text, a reward or None. {error}"
        ) from None


def mixed_rewards(samples: Sequence[Sample]) -> bool:
    """Keep a group only if its rewards differ. Otherwise it has no advantages, and no gradient."""
    by_turn = (np.trim_zeros([each for _, each in s.turn_rewards[:-1]], "b") for s in samples)
    return len({(s.reward, *turns) for s, turns in zip(samples, by_turn, strict=True)}) > 1


def resolve_workflow(name: str) -> Workflow:
    return resolve_function(
        "rollout.workflow", name, {"rlvr": rlvr, "tools": tools, "agent": agent, "env": env}
    )


def resolve_filter(name: str) -> Filter:
    return resolve_function("rollout.filter", name, {"mixed_rewards": mixed_rewards})
