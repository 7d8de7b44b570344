"""What the doctor tries on a GPU node. Both parts compile code at their first use."""

import asyncio
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.lm.engines.engine import EnginePlacement, ServedModel
from hpc_rl.lm.training.attention import model_inputs, skip_hidden_blocks
from hpc_rl.lm.training.packing import Example, pack_rows
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import EngineDescription

_SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 1024}


def try_attention(device: str) -> None:
    """One pass of the trainer's attention, forward and backward."""
    network = _small_network().to(device)
    skip_hidden_blocks(network)
    (layout,) = pack_rows([Example((0, 0), (1, 2, 3), [], [], [], [], [], [])], 3)
    network(**model_inputs(layout, network), use_cache=False).logits.sum().backward()


def try_engine(description: EngineDescription, job: Job, device: str) -> None:
    """Start the job's server on a small model with random weights, and have it make a token."""
    no_tokenizer: Any = None
    rollout = replace(job.rollout, backend=description.name, routing_replay=False)
    # The job's other options may only suit its own model.
    kept = re.compile(rf".*-backend|disable-.*|{description.memory_option}")
    options = {name: each for name, each in rollout.server_options.items() if kept.fullmatch(name)}
    rollout = replace(rollout, top_p_replay=False, server_args=options)

    async def serve(model: ServedModel) -> None:
        engine = description.build(model, rollout, EnginePlacement(ports=job.cluster.port_range))
        try:
            await engine.start()
            await engine.probe()
        finally:
            await engine.close()

    with tempfile.TemporaryDirectory(prefix="hpc-rl-doctor-") as folder:
        _small_network().save_pretrained(folder)
        model = ServedModel(
            folder=Path(folder),
            trust_remote_code=False,
            kind="llama",
            vocabulary=no_tokenizer,
            vocabulary_size=_SIZES["vocab_size"],
            context_length=_SIZES["max_position_embeddings"],
            routing_shape=(1, 0),
            device=device,
            dtype="bfloat16",
        )
        asyncio.run(serve(model))


def _small_network() -> Any:
    config = AutoConfig.for_model("llama", **_SIZES)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
