"""Float32 logits from a bfloat16 output layer, for the trainer and the torch engine alike.

Between 16 and 32, bfloat16 has steps of 0.125, which change a probability by up to 6%.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def keep_logits_in_float32(network: Any) -> None:
    layer = network.get_output_embeddings()
    if type(layer) is nn.Linear and network.dtype != torch.float32:
        layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows: Tensor = _Product.apply(hidden.flatten(0, -2), layer.weight)  # type: ignore[no-untyped-call]
    logits = rows.view(*hidden.shape[:-1], rows.shape[1])
    return logits if layer.bias is None else logits + layer.bias


class _Product(torch.autograd.Function):
    """It keeps the float32 sums that a GPU makes anyway. Gradients have the weights' type."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        if rows.is_cuda:
            return torch.mm(rows, weight.T, out_dtype=torch.float32)
        return rows.float() @ weight.float().T

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = context.saved_tensors
        gradient = gradients[0].to(weight.dtype)
        return gradient @ weight, gradient.T @ rows if context.needs_input_grad[1] else None
