"""Exporting a `transformers` model as `save_pretrained` would, a few tensors at a time.

Tied weights appear once, and fused experts are split again under their published names.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from hpc_rl.lm.model.files import CODE_FILES
from hpc_rl.spec.sections.backend import all_engines
from hpc_rl.weights.export import UNSHARDED, ExportPart, Sharding

# The files of a model's folder that training does not change.
_UNCHANGED_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*"),
    *("special_tokens_map.json", "added_tokens.json", "generation_config.json"),
)
# Those of every engine, since published weights may outlast a change of rollout.backend.
INSEPARABLE_LAYERS = [group for engine in all_engines() for group in engine.inseparable_layers]


class TensorRecipe(NamedTuple):
    """How to make one tensor of a state dict from the gathered values of live tensors."""

    sources: list[Tensor]
    make: Callable[..., Tensor] = lambda value: value


def tensor_recipes(network: Any) -> dict[str, TensorRecipe]:
    first_names: dict[Tensor, str] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: TensorRecipe([tensor]) for tensor, name in first_names.items()}


def export_pieces(
    network: Any, recipes: Mapping[str, TensorRecipe], sharding: Sharding = UNSHARDED
) -> list[ExportPart]:
    rename = _renamer(network)
    shapes = {
        name: each.make(*map(sharding.meta_like, each.sources)) for name, each in recipes.items()
    }
    published = {name: tensor.shape for name, tensor in rename(shapes).items()}

    def stands_alone(name: str) -> bool:
        try:
            alone = rename({name: shapes[name]})
        except (KeyError, ValueError, RuntimeError):
            return False
        return all(published.get(key) == tensor.shape for key, tensor in alone.items())

    together: dict[str, dict[str, TensorRecipe]] = {}
    for name, recipe in recipes.items():
        # Some models publish several as one, such as an attention layer's projections.
        is_inseparable = any(f".{layer}." in name for layer in chain(*INSEPARABLE_LAYERS))
        key = name if stands_alone(name) and not is_inseparable else name.rsplit(".", 2)[0]
        together.setdefault(key, {})[name] = recipe
    return [
        ExportPart(
            [s for each in some.values() for s in each.sources], partial(_convert, rename, some)
        )
        for some in together.values()
    ]


def export_files(
    network: Any, model: Path, *, with_code: bool = False, dtype: torch.dtype | None = None
) -> dict[str, bytes]:
    """The export's config and tokenizer files, by name."""
    config = copy.deepcopy(network.config)
    config.architectures, config.dtype = [type(network).__name__], dtype or network.dtype
    patterns = [*_UNCHANGED_FILES, CODE_FILES] if with_code else _UNCHANGED_FILES
    found = (file for pattern in patterns for file in model.glob(pattern))
    files = {file.name: file.read_bytes() for file in found if file.is_file()}
    return files | {"config.json": config.to_json_string().encode()}


def _renamer(network: Any) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """Gives tensors the architecture's published names, whatever the starting model's were."""
    rules = get_model_conversion_mapping(network, add_legacy=False)
    rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    stand_in: Any = SimpleNamespace(_weight_conversions=rules, config=network.config)
    return partial(revert_weight_conversion, stand_in) if rules else dict


def _convert(
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    recipes: Mapping[str, TensorRecipe],
    *values: Tensor,
) -> dict[str, Tensor]:
    rest = iter(values)
    return rename({n: r.make(*(next(rest) for _ in r.sources)) for n, r in recipes.items()})
