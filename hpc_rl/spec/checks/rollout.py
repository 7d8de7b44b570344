"""What the `rollout` section of a language job must satisfy beyond its types."""

import re
from urllib.parse import urlsplit

from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.backend import engine_with_server, parse_backend


def check_rollout(job: Job, layer: Layer) -> None:
    rollout = job.rollout
    has_own_workflow = ":" in rollout.workflow or "." in rollout.workflow
    is_scored = job.trainer.advantage != "none" or (job.is_evaluated and job.eval.every != 0)
    may_score_itself = has_own_workflow or rollout.workflow in ("agent", "env")
    if is_scored and not (rollout.reward or may_score_itself):
        raise layer.error(
            "",
            "rollout.reward is missing. Name gsm8k, math, code, or your own as in reward.py:score.",
        )
    if rollout.sampling.temperature == 0:
        raise layer.error(
            "rollout.sampling.temperature",
            "rollout.sampling.temperature must be above 0, or a group's rollouts are all alike. "
            "For greedy evaluation set eval.sampling.temperature.",
        )
    for key in ("rollout.sampling.top_k", "rollout.sampling.min_p"):
        if layer.get(key) == 1:
            raise layer.error(
                key,
                f"{key} is 1, so a group's rollouts are all alike. Change it, and for greedy "
                "evaluation set eval.sampling.temperature: 0.",
            )
    if rollout.filter == "mixed_rewards" and rollout.group_size == 1 and not has_own_workflow:
        raise layer.error(
            "rollout.group_size",
            "rollout.filter mixed_rewards would reject every group of one. "
            "Raise rollout.group_size.",
        )
    if job.data and job.data.curriculum:
        _check_curriculum(job, layer, has_own_workflow)
    _check_rewards(job, layer)
    _check_built_in_workflow(job, layer, has_own_workflow)
    _check_environment(job, layer)
    check_servers(job, layer)


def _check_curriculum(job: Job, layer: Layer, has_own_workflow: bool) -> None:
    key, lead = "data.curriculum", "rests the prompts whose rollouts have equal rewards"
    if job.has_seeds_as_tasks:
        raise layer.invalid(key, "needs the rows of data.train. Add them, or remove it.")
    if job.trainer.advantage == "none":
        raise layer.invalid(key, f"{lead}, but no reward is in this job's loss. Remove it.")
    if job.rollout.group_size == 1 and not has_own_workflow:
        raise layer.invalid(key, f"{lead}, so it needs a rollout.group_size above 1.")


def _check_environment(job: Job, layer: Layer) -> None:
    rollout = job.rollout
    if rollout.env_kwargs and not rollout.env:
        raise layer.invalid("rollout.env_kwargs", "does nothing without rollout.env. Remove it.")
    if rollout.env == "openenv" and not rollout.openenv:
        raise layer.invalid("rollout.env", "openenv needs rollout.openenv.app, as in server:app.")
    if rollout.openenv and rollout.env != "openenv":
        raise layer.invalid("rollout.openenv", "needs rollout.env: openenv. Add that.")
    if job.has_seeds_as_tasks:
        for key in ("trainer.epochs", *(() if layer.get("data.eval") else ["data.template"])):
            if layer.get(key):
                raise layer.invalid(key, "needs the rows of data.train. Add them, or remove it.")


def check_servers(job: Job, layer: Layer) -> None:
    servers = job.rollout.servers
    if not servers:
        return
    engine = engine_with_server(job.rollout)
    if not all(map(_is_server_url, servers)):
        raise layer.error(
            "rollout.servers",
            "Each of rollout.servers must be like http://node17:30000. A key goes into the "
            f"variable {engine.key_variable}.",
        )
    if len({url.rstrip("/") for url in servers}) < len(servers):
        raise layer.error("rollout.servers", "rollout.servers names a server twice. Remove one.")
    backend = parse_backend(job.rollout.backend)
    if (backend.engine, backend.replicas) != (engine.name, len(servers)):
        raise layer.error(
            "rollout.servers",
            f"rollout.servers needs one {engine.title} replica for each server. "
            f"Set rollout.backend: {engine.name}:d{len(servers)}.",
        )


def _check_rewards(job: Job, layer: Layer) -> None:
    given, rewards = job.rollout.reward, job.rollout.rewards
    if not given or isinstance(given, str):
        return
    if job.rollout.reward_kwargs:
        raise layer.error(
            "rollout.reward_kwargs",
            "rollout.reward_kwargs is for a single reward. Give each of several its own, as in "
            "reward: {format: {function: mine.py:format, kwargs: {strict: true}}}.",
        )
    if len(rewards) < len(given):
        raise layer.error(
            "rollout.reward",
            "rollout.reward has two functions of one name. Name them, as in "
            "{right: a.py:score, short: b.py:score}.",
        )
    for name in rewards:
        if not re.fullmatch(r"[\w-]+", name):
            key = f"rollout.reward.{name}"
            raise layer.error(key, f"{key} also names a metric. Use letters, digits, _ and -.")
    if not any(reward.weight for reward in rewards.values()):
        raise layer.error("rollout.reward", "Every reward has the weight 0. Give one a weight.")


def _check_built_in_workflow(job: Job, layer: Layer, has_own_workflow: bool) -> None:
    rollout = job.rollout
    examples = {"tools": "[tools.py:search]", "agent": "agent.py:solve", "env": "game.py:Game"}
    for name, example in examples.items():
        if rollout.workflow == name and not getattr(rollout, name):
            raise layer.error(
                "rollout.workflow", f"Workflow {name} needs rollout.{name}, as in {example}."
            )
        may_be_read = rollout.workflow == name or (name == "tools" and has_own_workflow)
        if getattr(rollout, name) and not may_be_read:
            raise layer.error(
                f"rollout.{name}",
                f"Workflow {rollout.workflow} doesn't use rollout.{name}. "
                f"Set rollout.workflow: {name}.",
            )
    if (name := rollout.workflow) not in ("tools", "env"):
        return
    if job.data and not job.data.chat:
        raise layer.error("data.chat", f"Workflow {name} holds a chat. Remove data.chat: false.")
    if job.data and job.data.last_assistant_message == "continue":
        key = "data.last_assistant_message"
        raise layer.error(key, f"Workflow {name} begins a new reply, so {key} can't be continue.")
    turns = rollout.workflow_kwargs.get("max_turns", 1)
    if not isinstance(turns, int) or turns < 1:
        raise layer.error(
            "rollout.workflow_kwargs", f"max_turns must be a whole number from 1, not {turns!r}."
        )


def _is_server_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_plain = url.port != 0 and not (url.username or url.password or url.query)
    except ValueError:
        return False
    return is_plain and url.scheme in ("http", "https") and bool(url.hostname)
