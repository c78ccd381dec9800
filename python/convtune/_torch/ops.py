"""The route for compiled graphs, transforms and higher derivatives.

One operator computes any direction. Each direction is linear in both of its inputs, and its
derivatives are the other two directions, so derivatives of every order stay within the budget.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from convtune._errors import ShapeError
from convtune._geometry import Geometry
from convtune._torch import ambient, backends
from convtune._torch.layer import Layer
from convtune._vocabulary import BACKWARD_DATA, FORWARD, INPUTS, RESULT, W, X, Y


class Call(NamedTuple):
    """The operator's arguments after its two tensors."""

    direction: int
    shape: Sequence[int]
    stride: Sequence[int]
    pre_padding: Sequence[int]
    post_padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    transposed: bool
    channels_last: bool
    options: str
    name: str


_layer = functools.lru_cache(maxsize=2048)(Layer)
_library = torch.library.Library("convtune", "DEF")
_library.define(
    "convolution(Tensor a, Tensor b, int direction, SymInt[] shape, SymInt[] stride, "
    "SymInt[] pre_padding, SymInt[] post_padding, SymInt[] dilation, SymInt groups, "
    "bool transposed, bool channels_last, str options, str name) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
convolution = torch.ops.convtune.convolution.default


def _shapes(a: Sequence[int], b: Sequence[int], call: Call) -> list[tuple[int, ...]]:
    shapes = [tuple(a), tuple(b)]
    shapes.insert(RESULT[call.direction], tuple(call.shape))
    return shapes


def _run(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    call = Call(*arguments)
    shapes = _shapes(a.shape, b.shape, call)
    geometry = Geometry(*map(tuple, call[2:6]), call.groups, call.transposed)  # type: ignore[arg-type, call-arg]
    layer = _layer(shapes[X], shapes[W], geometry, a.dtype, a.device, call.channels_last, call.name)
    # The extension sees only addresses, so a wrong operand would be read out of bounds.
    if shapes != layer.shapes or a.dtype != b.dtype or a.device != b.device:
        raise ShapeError(
            f"Operands with shapes {shapes} do not suit {geometry}, or differ in dtype or device."
        )
    forward = call.direction == (BACKWARD_DATA if call.transposed else FORWARD)
    override = (ambient.for_forward if forward else ambient.for_backward)(
        (shapes[X], shapes[W], geometry)
    )
    policy = backends.resolve(call.options, layer.host, override).policy
    return layer.compute_from(call.direction, a, b, policy)


def _fake(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    call = Call(*arguments)
    axes = list(range(len(call.shape)))
    order = [0, *axes[2:], 1] if call.channels_last else axes
    return torch.empty_permuted(call.shape, order, dtype=a.dtype, device=a.device)


def _save(ctx: Any, a: Tensor, b: Tensor, call: Call) -> None:
    ctx.call = call
    ctx.save_for_backward(a, b)


def gradients(
    a: Tensor, b: Tensor, call: Call, grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Of `a` and `b`, themselves differentiable."""
    operands = [a, b]
    operands.insert(RESULT[call.direction], grad)
    found: list[Tensor | None] = []
    for operand, needed in zip(INPUTS[call.direction], wanted, strict=False):
        direction = RESULT.index(operand)
        first, second = (operands[each] for each in INPUTS[direction])
        other = call._replace(direction=direction, shape=operands[operand].shape)
        found.append(differentiable(first, second, other) if needed else None)
    return found


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    a, b = ctx.saved_tensors
    return (*gradients(a, b, ctx.call, grad, needs), *[None] * (len(needs) - 2))


class _Transformable(torch.autograd.Function):
    """Adds what an operator cannot have: forward mode, and the rules that torch.func needs."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, boxed: "_Box") -> Tensor:
        return convolution(a, b, *boxed.call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, boxed = inputs
        _save(ctx, a, b, boxed.call)
        ctx.save_for_forward(a, b)

    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor, _: None) -> Tensor:
        a, b = ctx.saved_tensors
        return differentiable(da, b, ctx.call) + differentiable(a, db, ctx.call)

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], a: Tensor, b: Tensor, boxed: "_Box"
    ) -> tuple[Tensor, int]:
        return _vmap(info, dims, a, b, *boxed.call)


class _Box:
    """Keeps torch.func from taking a call apart in search of tensors."""

    def __init__(self, call: Call) -> None:
        self.call = call


def _vmap(
    info: Any, dims: Sequence[Any], a: Tensor, b: Tensor, *arguments: Any
) -> tuple[Tensor, int]:
    """Mapped samples join the batch if they share the weight, and become groups if not."""
    call, count = Call(*arguments), info.batch_size
    inputs, result = INPUTS[call.direction], RESULT[call.direction]
    shared = result != W and dims[inputs.index(W)] is None

    def axis_of(operand: int) -> int:
        return 0 if shared or operand == W else 1

    def folded(operand: int, tensor: Tensor, dim: int | None) -> Tensor:
        if shared and operand == W:
            return tensor
        if dim is None:
            tensor, dim = tensor.expand(count, *tensor.shape), 0
        return tensor.movedim(dim, axis_of(operand)).flatten(axis_of(operand), axis_of(operand) + 1)

    axis, shape = axis_of(result), list(call.shape)
    shape[axis] *= count
    wider = call._replace(shape=shape, groups=call.groups * (1 if shared else count))
    out = differentiable(folded(inputs[0], a, dims[0]), folded(inputs[1], b, dims[1]), wider)
    return out.unflatten(axis, (count, call.shape[axis])), axis


def differentiable(a: Tensor, b: Tensor, call: Call) -> Tensor:
    if torch.compiler.is_compiling():
        return convolution(a, b, *call)
    return _Transformable.apply(a, b, _Box(call))


_library.impl("convolution", _run, "CompositeExplicitAutograd")
torch.library.register_fake(convolution, _fake, lib=_library)
torch.library.register_vmap(convolution, _vmap, lib=_library)
torch.library.register_autograd(
    convolution,
    _backward,
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1], Call(*inputs[2:])),
    lib=_library,
)


@register_flop_formula(torch.ops.convtune.convolution)
def _flops(a: Sequence[int], b: Sequence[int], *arguments: Any, **_: Any) -> int:
    shapes = _shapes(a, b, Call(*arguments))
    return 2 * math.prod(shapes[Y]) * math.prod(shapes[W][1:])
