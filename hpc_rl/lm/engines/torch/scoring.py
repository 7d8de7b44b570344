"""What the torch engine does for a served model besides sampling: scoring given tokens."""

import inspect
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from hpc_rl.lm.engines.engine import ServedModel

# The logits of this many tokens take 0.6 GB with the largest vocabularies.
_CHUNK_TOKENS = 512


def load_classifier(model: ServedModel) -> Any:
    network = AutoModelForSequenceClassification.from_pretrained(
        model.folder, dtype=model.dtype, trust_remote_code=model.trust_remote_code
    )
    return network.to(model.device).eval()


@torch.inference_mode()
def sequence_logits(network: Any, tokens: list[int]) -> list[float]:
    logits = network(input_ids=torch.tensor([tokens], device=network.device)).logits
    return list(logits[0].float().tolist())


@torch.inference_mode()
def token_logprobs(network: Any, tokens: list[int], start: int) -> list[float]:
    """Of each token from `start` on. It goes in chunks if the model has the usual cache."""
    has_cache = "past_key_values" in inspect.signature(network.forward).parameters
    size = _CHUNK_TOKENS if has_cache else len(tokens)
    ids, found = torch.tensor(tokens, device=network.device), list[float]()
    cached: dict[str, Any] = {}
    for inputs, targets in zip(ids[:-1].split(size), ids[1:].split(size), strict=True):
        output = network(input_ids=inputs[None], use_cache=has_cache, **cached)
        cached = {"past_key_values": output.past_key_values} if has_cache else {}
        found += output.logits[0].float().log_softmax(-1).gather(1, targets[:, None])[:, 0].tolist()
    return found[start - 1 :]
