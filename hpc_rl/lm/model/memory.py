"""Estimates of a trainer rank's GPU memory, from a model's config. It needs no torch."""

from collections.abc import Mapping
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from hpc_rl.lm.model.shape import can_divide_rows, expert_count, splits_of_heads
from hpc_rl.spec.sections.trainer import TrainerSettings

# The rest of a GPU is for CUDA itself, for collectives, and for gaps between allocations.
USABLE = 0.9
# Bytes a parameter: a float32 master weight and Adam's two moments.
OPTIMIZER_BYTES = 12
# The most logits held at once, and the least tokens that a pass has room for, by kind of device.
LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}
MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
# DeepSpeed's stage3_max_live_parameters.
_LIVE_PARAMETERS = 1e9


class ModelSize(NamedTuple):
    """What a model's memory depends on. Bytes are for bfloat16, and 0 where they are unknown."""

    parameters: int
    vocabulary: int = 0
    layers: int = 0
    # What a layer keeps of each token for the backward pass, and how much of that is its input.
    layer_bytes: int = 0
    input_bytes: int = 0
    # The numbers of ranks that can share a row.
    splits: tuple[int, ...] = (1,)
    # How many of the parameters are experts'.
    expert_parameters: int = 0

    @classmethod
    def of(cls, config: Mapping[str, Any], parameters: int = 0) -> Self:
        """From config.json. Without `parameters`, they are counted as for Llama or Qwen."""
        config = config.get("text_config") or config
        try:
            return cls._of_transformer(config, parameters)
        except (KeyError, TypeError, ZeroDivisionError):
            return cls(parameters)

    @classmethod
    def _of_transformer(cls, config: Mapping[str, Any], parameters: int) -> Self:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        key_heads = config.get("num_key_value_heads") or heads
        queries_and_keys = head_size * (heads + key_heads)
        layers, vocabulary = config["num_hidden_layers"], config["vocab_size"]
        experts = expert_count(config)
        inner = (experts and config.get("moe_intermediate_size")) or config["intermediate_size"]
        # A gated MLP keeps four tensors of its inner width. An expert also keeps its own copies
        # of the token, before and after.
        mlp = config["num_experts_per_tok"] * (8 * inner + 6 * hidden) if experts else 8 * inner
        # A norm keeps its input in float32, and two tensors in bfloat16. Attention keeps queries,
        # keys, values and output, and many models have norms of queries and keys too.
        layer_bytes = 2 * 8 * hidden + (4 + 6) * queries_and_keys + mlp
        rows = layers * (2 * queries_and_keys + 3 * inner * max(experts, 1))
        rows += vocabulary * (1 if config.get("tie_word_embeddings") else 2)
        is_divisible = can_divide_rows(SimpleNamespace(**config))
        splits = tuple(splits_of_heads(heads, key_heads)) if is_divisible else (1,)
        parameters = parameters or rows * hidden
        in_experts = min(layers * 3 * inner * experts * hidden, parameters)
        return cls(parameters, vocabulary, layers, layer_bytes, 2 * hidden, splits, in_experts)

    def token_bytes(self, checkpointing: bool) -> int:
        if checkpointing:
            return self.layers * self.input_bytes + self.layer_bytes
        return self.layers * self.layer_bytes


class MemoryPlan(NamedTuple):
    """The bytes that a rank needs at its peak, and the choices that they rest on."""

    # Weights, gradients and the optimizer's state.
    state: float
    activations: float
    row_tokens: int
    checkpointing: bool

    @property
    def total(self) -> float:
        return self.state + self.activations


def row_budget(settings: TrainerSettings, longest_sample: int, device: str) -> int:
    """The tokens of a pass. The longest sample must fit anyway, so all rows may be as long."""
    least = MICRO_BATCH_TOKENS[device] * settings.sequence_parallel
    return settings.micro_batch_tokens or max(least, longest_sample)


def plan_memory(
    settings: TrainerSettings, model: ModelSize, ranks: int, longest_sample: int, gpu: float
) -> MemoryPlan:
    """For GPUs of `gpu` bytes. It turns activation checkpointing on if that is left to it."""
    row = max(row_budget(settings, longest_sample, "cuda"), longest_sample)
    tokens = row / settings.sequence_parallel
    copies = _networks(settings) * weight_bytes(settings) / 2
    # A chunk of logits, its log-probabilities, and their gradients, in float32.
    logits = 4 * 4 * min(tokens * model.vocabulary, LOGITS_AT_ONCE["cuda"])
    state = _state_bytes(settings, model, ranks)
    plain, checkpointed = (
        MemoryPlan(state, copies * tokens * model.token_bytes(is_on) + logits, row, is_on)
        for is_on in (False, True)
    )
    if settings.activation_checkpointing == "auto":
        return plain if plain.total <= USABLE * gpu else checkpointed
    return checkpointed if settings.activation_checkpointing else plain


def changes_that_fit(
    settings: TrainerSettings, model: ModelSize, ranks: int, longest_sample: int, gpu: float
) -> dict[str, object]:
    """The keys to change so that the job fits, with as little loss of speed as may be, or none."""
    sizes = [size for size in model.splits if ranks % size == 0]
    budgets = [settings.micro_batch_tokens, longest_sample][: 1 + bool(settings.micro_batch_tokens)]
    stages = range(settings.zero, 4)
    checkpointing = [settings.activation_checkpointing, True]
    options = product(["none", "optimizer", "all"], sizes, stages, checkpointing, budgets)
    keys = (
        "offload",
        "sequence_parallel",
        "zero",
        "activation_checkpointing",
        "micro_batch_tokens",
    )
    for values in options:
        other = replace(settings, **dict(zip(keys, values, strict=True)))
        is_valid = other.offload != "all" or other.zero == 3
        if is_valid and plan_memory(other, model, ranks, longest_sample, gpu).total <= USABLE * gpu:
            return {k: v for k, v in zip(keys, values, strict=True) if v != getattr(settings, k)}
    return {}


def weight_bytes(settings: TrainerSettings) -> int:
    """For each parameter, on a GPU."""
    return 4 if settings.precision == "float32" else 2


def trained_networks(settings: TrainerSettings) -> int:
    """An adapter is too small to count."""
    return 0 if settings.lora else _networks(settings)


def _networks(settings: TrainerSettings) -> int:
    return 2 if settings.advantage == "gae" else 1


def _state_bytes(settings: TrainerSettings, model: ModelSize, ranks: int) -> float:
    is_offloaded, stage = (
        settings.offload != "none",
        settings.zero_stage(weight_bytes(settings) == 2),
    )
    networks = _networks(settings) + bool(settings.kl_weight and not settings.lora)
    trained = trained_networks(settings)
    own = model.parameters - model.expert_parameters * (1 - 1 / settings.expert_parallel)

    def held(divided_from: int, offloaded: bool) -> float:
        """How many of one network's parameters."""
        return 0 if offloaded else model.parameters / ranks if stage >= divided_from else own

    weights = networks * held(3, settings.offload == "all")
    weights += min(own, _LIVE_PARAMETERS) if stage == 3 else 0
    # Gradients are summed in float32.
    gradients = 4 * trained * held(2, is_offloaded and stage >= 2)
    optimizer = OPTIMIZER_BYTES * trained * held(1, is_offloaded)
    return weight_bytes(settings) * weights + gradients + optimizer
