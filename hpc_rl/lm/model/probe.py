"""The probe: a fixed input that the trainer and each engine score, to show their weights agree."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

# Low ids are a tokenizer's common words, on which rounding makes least difference.
_IDS = (290, 515, 346, 738, 262, 603, 427, 851, 318)
# The mean absolute difference of log-probabilities, by the coarser of the two precisions.
_TOLERANCES = {"float32": 0.005, "bfloat16": 0.3}


def probe_tokens(vocabulary_size: int) -> list[int]:
    return [token % vocabulary_size for token in _IDS]


def score_probe(network: Any) -> tuple[float, ...]:
    """The log-probability of each token but the first."""
    import torch

    ids = probe_tokens(network.config.get_text_config().vocab_size)
    tokens = torch.tensor([ids], device=network.device)
    with torch.no_grad():
        table = network(input_ids=tokens[:, :-1], use_cache=False).logits[0].float().log_softmax(-1)
    return tuple(table.gather(1, tokens[0, 1:, None]).flatten().tolist())


def distance(found: Sequence[float], expected: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(found, expected, strict=True))


def tolerance(*precisions: str) -> float:
    """The distance to allow. Any precision but float32 may be as coarse as bfloat16."""
    return _TOLERANCES["float32" if set(precisions) == {"float32"} else "bfloat16"]
