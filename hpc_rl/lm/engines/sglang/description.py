"""What the rest of hpc-rl knows about SGLang."""

import math
from collections.abc import Iterator
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.engines.sglang import KEY_VARIABLE, PORTS_PER_SERVER
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import EngineDescription, parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import LoraSettings

# These tell us about a server that already runs. All its other options were given at its start.
_READ_BY_CLIENT = ("context-length", "dtype", "load-format", "enable-lora")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
# By model_type, the layers for which SGLang is known to serve an adapter: all of the linear ones.
_LORA_LAYERS = {
    **dict.fromkeys(
        ("llama", "qwen2", "qwen3"), (*_ATTENTION, "gate_proj", "up_proj", "down_proj")
    ),
    "qwen3_moe": _ATTENTION,
}
# It fuses layers, and fails to load an adapter for the first of a pair without the second.
_LORA_NEEDS = (
    ("q_proj", "v_proj"),
    ("v_proj", "q_proj"),
    ("k_proj", "q_proj"),
    ("up_proj", "gate_proj"),
)
# A larger batch gains little from a CUDA graph, which takes memory from the cache.
_MAX_GRAPH_BATCH = 512


class SGLangDescription(EngineDescription):
    """SGLang's entry in the table of engines."""

    title = "SGLang"
    has_tensor_parallelism = True
    package = "sglang"
    ports = PORTS_PER_SERVER
    key_variable = KEY_VARIABLE
    memory_option = "mem-fraction-static"
    needs = (
        "It needs glibc 2.34 or later, and nvcc and a C++ compiler on PATH. Load them in "
        "cluster.setup, or set cluster.container."
    )
    # It fuses these, and silently drops either unless one update brings both.
    inseparable_layers = (("q_a_proj", "kv_a_proj_with_mqa"),)

    def build(self, model: Any, rollout: RolloutSettings, placement: Any) -> Any:
        from hpc_rl.lm.engines.sglang.engine import SGLangEngine

        return SGLangEngine(model, rollout, placement)

    def follower(self, model: Any, rollout: RolloutSettings, ports: range, node: int) -> Any:
        from hpc_rl.lm.engines.sglang.server import follower_launcher

        return follower_launcher(model, rollout, ports, node)

    def unused_keys(self, rollout: RolloutSettings) -> Iterator[tuple[str, str]]:
        own_limit = "SGLang's limit is rollout.server_args.max-running-requests."
        yield "rollout.max_sequences", f"is only for the torch engine. Remove it. {own_limit}"
        if not rollout.servers:
            return
        for_starting = ["rollout.python", "cluster.ports"]
        for name in rollout.server_args:
            if name.lstrip("-").replace("_", "-") not in _READ_BY_CLIENT:
                for_starting.append(f"rollout.server_args.{name}")
        for key in for_starting:
            yield key, "does nothing with rollout.servers, which already run. Remove it."

    def check_model(self, config: Any) -> None:
        is_moe = config.model_type == "qwen3_moe"
        if is_moe and (config.mlp_only_layers or config.decoder_sparse_step != 1):
            raise BadInput(
                "SGLang takes every layer of a qwen3_moe model for a mixture of experts, so it "
                "would serve this one, which has dense layers, with wrong weights. "
                "Use the torch engine."
            )

    def context_length(self, rollout: RolloutSettings) -> int | None:
        length = rollout.server_options.get("context-length")
        return length if isinstance(length, int) else None

    def default_options(
        self, job: Job, model_type: str, takes_turns: bool, is_trained: bool
    ) -> dict[str, Any]:
        import torch

        rollout, has_lora = job.rollout, bool(job.trainer.lora)
        on_gpu = bool(torch.cuda.device_count())
        options: dict[str, Any] = {}
        if takes_turns:
            options["enable-memory-saver"] = on_gpu
            # Or its schedulers keep polling on the cores that the trainer needs.
            options["sleep-on-idle"] = True
            # No update brings the weights that an adapter is added to.
            options["enable-weights-cpu-backup"] = on_gpu and has_lora
        samplings = [rollout.sampling, job.eval.sampling or rollout.sampling]
        if any(each.min_p for each in samplings) and any(each.top_p < 1 for each in samplings):
            # While any request of a batch has a min-p, FlashInfer's sampler normalises between
            # top-k and top-p, for all of them. The plain sampler never does.
            options["sampling-backend"] = "pytorch"
        if rollout.servers:
            return options
        if "schedule-policy" not in rollout.server_options:
            # The probe goes first, and then the rollouts that are due soonest.
            options |= {"enable-priority-scheduling": True, "default-priority-value": 0}
            options["disable-priority-preemption"] = True
        if is_trained:
            options["cuda-graph-max-bs-decode"] = min(_sequences_of_replica(job), _MAX_GRAPH_BATCH)
        # Its adapters need pinned memory, which torch has only beside a GPU.
        if is_trained and job.trainer.lora and rollout.server_options.get("enable-lora", on_gpu):
            options |= _adapter_options(job.trainer.lora, model_type)
        if is_trained and not (has_lora or "quantization" in rollout.server_options):
            # It starts sooner with random weights. `coverage.py` finds any that an update misses.
            options["load-format"] = "dummy"
        return options


def _sequences_of_replica(job: Job) -> int:
    """How many may run at once. By itself, SGLang decodes over 256 without its CUDA graphs."""
    rollout = job.rollout
    groups = rollout.max_concurrent or (rollout.max_staleness + 1) * job.trainer.batch_size
    fewest = rollout.autoscale.min if rollout.autoscale else parse_backend(rollout.backend).replicas
    return math.ceil(groups / fewest) * rollout.group_size


def _adapter_options(lora: LoraSettings, model_type: str) -> dict[str, Any]:
    """None where SGLang can't serve the adapter, which the replica then merges."""
    known = _LORA_LAYERS.get(model_type, ())
    targets = set(lora.targets or known)
    lacks_partner = any(one in targets and other not in targets for one, other in _LORA_NEEDS)
    if not known or lacks_partner or not targets.issubset(known):
        return {}
    return {
        "enable-lora": True,
        "max-lora-rank": lora.rank,
        "lora-target-modules": sorted(targets),
        "lora-strict-loading": True,
    }
