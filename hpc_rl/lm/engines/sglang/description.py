"""What the rest of hpc-rl knows about SGLang."""

from collections.abc import Iterator
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.engines.sglang import KEY_VARIABLE, PORTS_PER_SERVER
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import EngineDescription
from hpc_rl.spec.sections.rollout import RolloutSettings

# These tell us about a server that already runs. All its other options were given at its start.
_READ_BY_CLIENT = ("context-length", "dtype", "load-format")


class SGLangDescription(EngineDescription):
    """SGLang's entry in the table of engines."""

    title = "SGLang"
    has_tensor_parallelism = True
    package = "sglang"
    ports = PORTS_PER_SERVER
    key_variable = KEY_VARIABLE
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

    def default_options(self, job: Job, takes_turns: bool, is_trained: bool) -> dict[str, Any]:
        rollout, has_lora = job.rollout, bool(job.trainer.lora)
        options: dict[str, Any] = {}
        if takes_turns:
            import torch

            on_gpu = bool(torch.cuda.device_count())
            options["enable-memory-saver"] = on_gpu
            # Or its schedulers keep polling on the cores that the trainer needs.
            options["sleep-on-idle"] = True
            # An adapter brings only the weights that it changes.
            options["enable-weights-cpu-backup"] = on_gpu and has_lora
        samplings = [rollout.sampling, job.eval.sampling or rollout.sampling]
        if any(each.min_p for each in samplings) and any(each.top_p < 1 for each in samplings):
            # While any request of a batch has a min-p, FlashInfer's sampler normalises between
            # top-k and top-p, for all of them. The plain sampler never does.
            options["sampling-backend"] = "pytorch"
        if rollout.servers:
            return options
        if "schedule-policy" not in rollout.server_options:
            # So that the probe need not queue behind the rollouts.
            options |= {"enable-priority-scheduling": True, "default-priority-value": 0}
        if is_trained and not (has_lora or "quantization" in rollout.server_options):
            # It starts sooner with random weights. The probe shows any that an update misses.
            options["load-format"] = "dummy"
        return options
