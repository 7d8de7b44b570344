"""Log-probabilities of chosen tokens, without ever holding tokens x vocabulary logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hpc_rl.errors import RunError
from hpc_rl.lm.model.memory import LOGITS_AT_ONCE
from hpc_rl.lm.model.output_layer import keep_logits_in_float32
from hpc_rl.lm.training.packing import Example, TokenLayout
from hpc_rl.lm.training.routing import RecordedRouting
from hpc_rl.lm.training.row_part import RowPart
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.export import UNSHARDED, Sharding

Head = Callable[[Tensor], Tensor]


class TokenScores(NamedTuple):
    """Two tensors of shape [trained tokens], at the temperature that sampled each token."""

    # Normalised over the token's kept set, if it has one.
    logprobs: Tensor
    # Over the whole vocabulary.
    entropies: Tensor


class LogprobScorer:
    """Computes log-probabilities: the model up to its output layer, then that layer in chunks."""

    def __init__(self, network: Any, sharding: Sharding = UNSHARDED) -> None:
        self._network = network
        self._head = network.get_output_embeddings()
        self._vocabulary_size = sharding.whole_shape(self._head.weight)[0]
        self.find_routers()
        keep_logits_in_float32(network)
        self._head.forward = partial(_head_forward, self._head.forward)
        self._transform: Head | None = None

    def find_routers(self) -> None:
        """Call it again when the network's mixture layers have been replaced."""
        self._routing = RecordedRouting(self._network)

    def score(
        self,
        layout: TokenLayout,
        ranks: Ranks,
        *,
        entropy_gradient: bool = False,
        use_recorded_routing: bool = True,
    ) -> TokenScores:
        """`ranks` share the layout's row. Each of them gets the scores of all its tokens."""
        device, part = self._network.device, RowPart(layout, self._network, ranks)
        transform = self._transform = self._transform or self._find_transform(part)
        experts = layout.experts() if use_recorded_routing else None
        self._routing.use(None if experts is None else experts[part.span].to(device))
        hidden = part.at_predictors(self._hidden_states(part.inputs))
        tokens = [target for example in layout.examples for target in example.targets]
        targets = torch.tensor(tokens, dtype=torch.long)[part.is_own].to(device)
        size = max(LOGITS_AT_ONCE[device.type] // self._vocabulary_size, 1)
        temperatures = _temperatures(layout.examples)[part.is_own].split(size)
        kept_sizes, kept_ids = _kept_sets(layout.examples)
        sizes = kept_sizes[part.is_own].split(size)
        own_ids = kept_ids[part.is_own.repeat_interleave(kept_sizes)]
        ids = own_ids.split([int(each.sum()) for each in sizes])

        def in_chunks(head: Head, hidden: Tensor) -> tuple[Tensor, ...]:
            columns = (hidden.split(size), targets.split(size), temperatures, sizes, ids)
            *earlier, last = zip(*columns, strict=True)
            score = partial(self._score, lambda x: transform(head(x).float()), entropy_gradient)
            # The backward pass begins with the last chunk, so only the others are computed again.
            parts = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier]
            return tuple(map(torch.cat, zip(*parts, score(*last), strict=True)))

        return TokenScores(*map(part.with_other_parts, self._head(hidden, in_chunks)))

    def _hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        """The output layer's input, taken by a hook, since models differ before that layer."""
        taken = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]

        with self._head.register_forward_pre_hook(take):
            self._network(**inputs, use_cache=False)
        return taken[0]

    def _score(
        self,
        head: Head,
        entropy_gradient: bool,
        hidden: Tensor,
        targets: Tensor,
        temperatures: Tensor,
        sizes: Tensor,
        ids: Tensor,
    ) -> TokenScores:
        logits = head(hidden)
        if (temperatures != 1).any():
            logits = logits / temperatures.to(logits.device)[:, None]
        table = logits.log_softmax(-1)
        whole = table if entropy_gradient else table.detach()
        entropies = -torch.linalg.vecdot(whole.exp(), whole)
        if len(ids):
            table = table.masked_fill(_dropped(table, targets, sizes, ids), -torch.inf)
            table = table.log_softmax(-1)
        return TokenScores(table.gather(1, targets[:, None]).squeeze(1), entropies)

    @torch.no_grad()
    def _find_transform(self, part: RowPart) -> Head:
        """The scale and the soft cap that the model applies after its output layer.

        Each architecture has its own names for them, so we pass known logits through and look. That
        must wait for the first use: a sharded model has no weights until the back end wraps it.
        """
        self._routing.use(None)
        tiny, huge = 2.0**-20, 2.0**40
        known = torch.tensor([tiny, huge, -50.0, 1.0, 20.0], device=self._network.device)
        raw = known[None, :, None].expand(1, -1, self._vocabulary_size)
        with (
            self._head.register_forward_pre_hook(lambda _, given: given[0][:, :0]),
            self._head.register_forward_hook(lambda *_: raw.clone()),
        ):
            transformed = self._network(**part.inputs, use_cache=False).logits
        if transformed.shape == raw.shape:
            scale, top = transformed[0, 0, 0].item() / tiny, transformed[0, 1, 0].item()
            cap = top if top < scale * huge / 2 else None
            if torch.allclose(transformed.float(), _scaled_and_capped(raw, scale, cap), rtol=1e-4):
                return partial(_scaled_and_capped, scale=scale, cap=cap)
        raise RunError(
            f"model: {type(self._network).__name__} changes its logits by more than a scale and "
            "a soft cap, which the trainer can't follow. Choose another model."
        )


def _head_forward(head: Head, hidden: Tensor, through: Callable[..., Any] | None = None) -> Any:
    """The output layer's `forward`, which can run all chunks within one call.

    A sharded layer is gathered on each call, and ranks have different numbers of chunks.
    """
    return through(head, hidden) if through else head(hidden)


def _temperatures(examples: list[Example]) -> Tensor:
    """Each trained token's temperature, on the host, so reading it doesn't wait for the GPU."""
    values = [value for each in examples for value in each.temperatures]
    return torch.tensor(values, dtype=torch.float32)


def _kept_sets(examples: list[Example]) -> tuple[Tensor, Tensor]:
    """The size of each trained token's set, which is 0 if it has none, and the sets end to end."""
    sizes = [
        np.zeros(len(each.targets), int) if each.kept_sizes is None else each.kept_sizes
        for each in examples
    ]
    ids = [np.empty(0, int), *(each.kept_ids for each in examples if each.kept_ids is not None)]
    return torch.from_numpy(np.concatenate(sizes)).long(), torch.from_numpy(np.concatenate(ids))


def _dropped(table: Tensor, targets: Tensor, sizes: Tensor, ids: Tensor) -> Tensor:
    """A [tokens, vocabulary] mask of the ids that sampling left out, never the sampled one."""
    sizes, ids = sizes.to(table.device), ids.to(table.device)
    dropped = (sizes > 0)[:, None].expand_as(table).clone()
    dropped[torch.repeat_interleave(sizes), ids] = False
    return dropped.scatter_(1, targets[:, None], False)


def _scaled_and_capped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is not None:
        return cap * (logits * (scale / cap)).tanh()
    return logits if scale == 1 else logits * scale
