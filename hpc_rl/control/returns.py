"""The returns of the newest episodes."""

import torch
from torch import Tensor, nn

from hpc_rl.stats import Mean

_KEPT = 100


class RecentReturns(nn.Module):
    # Since the run began.
    episodes: Tensor
    # The newest is last.
    returns: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("episodes", torch.tensor(0))
        self.register_buffer("returns", torch.zeros(_KEPT, dtype=torch.float64))

    def add(self, returns: list[float]) -> None:
        self.episodes += len(returns)
        self.returns.copy_(torch.cat([self.returns, self.returns.new_tensor(returns)])[-_KEPT:])

    def mean(self) -> Mean:
        return Mean(float(self.returns.sum()), min(int(self.episodes), _KEPT))
