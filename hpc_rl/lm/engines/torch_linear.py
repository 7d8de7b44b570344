"""Linear layers for decoding on a CPU, where a few tokens meet all the weights."""

from types import MethodType

from torch import Tensor, nn

# MKL has kernels for so many columns, and is slower for those between.
_WIDTHS = (2, 4, 8, 16, 24, 32)


def put_weights_first(network: nn.Module) -> None:
    """MKL repacks a product's second factor, which had better be the tokens."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    count = inputs.shape[:-1].numel()
    if count > _WIDTHS[-1]:
        return nn.Linear.forward(layer, inputs)
    rows = inputs.reshape(count, layer.in_features)
    if missing := next(width for width in _WIDTHS if width >= count) - count:
        rows = nn.functional.pad(rows, (0, 0, 0, missing))
    outputs = (layer.weight @ rows.T).T[:count].contiguous()
    outputs = outputs.view(*inputs.shape[:-1], layer.out_features)
    return outputs if layer.bias is None else outputs + layer.bias
