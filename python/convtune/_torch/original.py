"""Torch's own convolution, even while `enable()` is on."""

import threading
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from convtune._geometry import Geometry
from convtune._vocabulary import BACKWARD_DATA, FORWARD

_convolution_backward = torch.ops.aten.convolution_backward.default


class _Bypass(threading.local):
    """While a thread is inside, `enable()`'s kernels pass its calls on."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


bypass = _Bypass()


def pads(pre: Sequence[int], post: Sequence[int]) -> list[int]:
    """As `F.pad` takes them."""
    return [side for pair in reversed(list(zip(pre, post, strict=True))) for side in pair]


def compute(
    direction: int, x: Tensor, w: Tensor, y: Tensor, g: Geometry, bias: Tensor | None = None
) -> Tensor:
    """One direction's result, newly allocated. The result's own operand gives only its shape."""
    padding, extra = g.pre_padding, None
    if g.pre_padding != g.post_padding:
        padding = tuple(map(min, g.pre_padding, g.post_padding))
        extra = pads(*([a - b for a, b in zip(side, padding, strict=True)] for side in g[1:3]))
    arguments = (g.stride, padding, g.dilation, False, (0,) * len(padding), g.groups)
    with bypass, torch._C._DisableAutocast():
        if extra:
            x = F.pad(x, extra)
        if direction == FORWARD:
            return torch.convolution(x, w, bias, *arguments)
        data = direction == BACKWARD_DATA
        dx, dw, _ = _convolution_backward(y, x, w, None, *arguments, (data, not data, False))
    if data and extra:
        for axis in range(1, len(padding) + 1):
            before, after = extra[2 * axis - 2 : 2 * axis]
            dx = dx.narrow(-axis, before, dx.size(-axis) - before - after)
    return dx if data else dw


def backend_of(x: Tensor, w: Tensor, g: Geometry) -> "torch._C.ConvBackend":
    """The kernel that torch would pick, for a layer's input and weight."""
    zeros = (0,) * len(g.stride)
    return torch._C._select_conv_backend(
        x, w, None, g.stride, g.pre_padding, g.dilation, g.transposed, zeros, g.groups, None
    )


def is_channels_last(x: Tensor, w: Tensor, g: Geometry) -> bool:
    """Whether torch would give this layer's output and gradients in channels-last order."""
    if x.dim() == 3:
        # Torch makes a 1-D input contiguous and runs it as 2-D, so only the weight can decide.
        if w.is_contiguous():
            return False
        g = Geometry((1, *g.stride), (0, *g[1]), (0, *g[2]), (1, *g.dilation), *g[4:])
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    if g.pre_padding != g.post_padding:
        g = g._replace(pre_padding=g.post_padding)
    layout = torch._C._conv_determine_backend_memory_format(x, w, backend_of(x, w, g))
    return layout != torch.contiguous_format
