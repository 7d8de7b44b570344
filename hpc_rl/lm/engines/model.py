"""The facts about a model on which all engines must agree."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoTokenizer

from hpc_rl.lm.vocabulary import Vocabulary
from hpc_rl.spec.trainer import Precision


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """The starting model's folder, what it says about the model, and how the model is to run."""

    folder: Path
    trust_remote_code: bool
    # Its model_type.
    kind: str
    vocabulary: Vocabulary
    vocabulary_size: int
    # None for a model without positions, such as Mamba.
    context_length: int | None
    # Layers, and experts a token, which are 0 in a dense model.
    routing_shape: tuple[int, int]
    device: str
    dtype: str

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.vocabulary.stop_ids

    @classmethod
    def read(cls, folder: Path, precision: Precision, trust_remote_code: bool = False) -> Self:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        config = whole.get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # Counting devices, unlike asking whether one is available, leaves CUDA uninitialised.
        device = "cuda" if torch.cuda.device_count() else "cpu"
        automatic = "bfloat16" if device == "cuda" else "float32"
        return cls(
            folder=folder,
            trust_remote_code=trust_remote_code,
            kind=whole.model_type,
            vocabulary=Vocabulary.read(folder, config, tokenizer),
            vocabulary_size=config.vocab_size,
            context_length=getattr(config, "max_position_embeddings", None),
            routing_shape=(
                getattr(config, "num_hidden_layers", 0),
                getattr(config, "num_experts_per_tok", None) or 0,
            ),
            device=device,
            dtype=automatic if precision == "auto" else precision,
        )
