"""One rank's part of a micro-batch. Under sequence parallelism, several ranks share its row."""

from typing import Any

from torch import Tensor

from hpc_rl.lm.training.attention import model_inputs
from hpc_rl.lm.training.packing import TokenLayout
from hpc_rl.train.ranks import Ranks


class RowPart:
    """A stretch of a micro-batch's tokens, and the trained tokens that are predicted there.

    Each of `ranks` has a stretch of equal length. A rank that is alone has the whole micro-batch.
    """

    def __init__(self, layout: TokenLayout, network: Any, ranks: Ranks) -> None:
        self.inputs = model_inputs(layout, network, parts=ranks.size)
        for name in self.inputs.keys() & {"input_ids", "position_ids"}:
            self.inputs[name] = self.inputs[name].chunk(ranks.size, dim=1)[ranks.rank]
        length = self.inputs["input_ids"].numel()
        # Its place in the layout's flattened tokens.
        self.span = slice(ranks.rank * length, (ranks.rank + 1) * length)
        places = layout.predictors - self.span.start
        # For each trained token of the micro-batch. It is on the host.
        self.is_own = (places >= 0) & (places < length)
        self._predictors = places[self.is_own]
        self._ranks = ranks

    def at_predictors(self, hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1).index_select(0, self._predictors.to(hidden.device))

    def with_other_parts(self, values: Tensor) -> Tensor:
        """A collective: from this part's values to those of all the micro-batch's trained tokens.

        Every rank can then compute the whole loss. A gradient flows only into its own values, so
        the ranks' gradients add up to that of the loss.
        """
        if self._ranks.size == 1:
            return values
        is_own = self.is_own.to(values.device)
        own = values.new_zeros(len(is_own)).masked_scatter(is_own, values)
        return own.where(is_own, self._ranks.sum_tensor(own.detach()))
