"""Whether the model can do what the job asks of its engine. It needs no torch."""

import re
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.chat_template import Tools
from hpc_rl.lm.data.prompts import Prompter
from hpc_rl.lm.generation import top_k_fault
from hpc_rl.lm.vocabulary import Vocabulary
from hpc_rl.spec.backend import parse_backend
from hpc_rl.spec.job import Job
from hpc_rl.spec.suggest import closest


def check_engine(job: Job, config: Any) -> None:
    rollout = job.rollout
    _check_heads(job, config)
    if rollout.routing_replay and not getattr(config, "num_experts_per_tok", None):
        raise BadInput(
            f"rollout.routing_replay needs a mixture of experts, but this {config.model_type} "
            "model's config.json has no num_experts_per_tok. Remove it."
        )
    if parse_backend(rollout.backend).engine == "sglang" and _is_partly_dense_qwen3_moe(config):
        raise BadInput(
            "SGLang takes every layer of a qwen3_moe model for a mixture of experts, so it would "
            "serve this one, which has dense layers, with wrong weights. Use the torch engine."
        )
    if fault := top_k_fault(rollout, rollout.sampling):
        raise BadInput(f"rollout.sampling.{fault}")


def check_chat(job: Job, vocabulary: Vocabulary, tools: Tools) -> None:
    assert job.data
    template = Prompter(job.data, vocabulary).template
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
    own = job.rollout.server_options.get("context-length")
    if parse_backend(job.rollout.backend).engine == "sglang" and isinstance(own, int):
        return own
    return getattr(config, "max_position_embeddings", None)


def _check_heads(job: Job, config: Any) -> None:
    tp = parse_backend(job.rollout.backend).tp
    heads = getattr(config, "num_attention_heads", None) or tp
    shared = getattr(config, "num_key_value_heads", None) or heads
    # Key-value heads are divided among the GPUs, or copied where there are fewer.
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (shared % n, n % shared)]
    if tp not in fitting:
        raise BadInput(
            f'rollout.backend "{job.rollout.backend}" splits the model over {tp} GPUs, but it has '
            f"{heads} attention heads and {shared} key-value heads. "
            f"Use {' or '.join(f't{n}' for n in fitting)}."
        )


def _is_partly_dense_qwen3_moe(config: Any) -> bool:
    if config.model_type != "qwen3_moe":
        return False
    return bool(config.mlp_only_layers or config.decoder_sparse_step != 1)
