"""Takes each call by the cheapest route that is right for it.

Plain eager tensors take the short route here. Compiled graphs and transforms take the operator
in `ops`. Exporters, and whatever convtune cannot run, get torch's own convolution.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from convtune._geometry import make_problem
from convtune._settings import Resolved
from convtune._torch import backends, ops, original
from convtune._torch.arguments import (
    Arguments,
    Shaped,
    call_torch,
    leave_to_torch,
    obstacle,
    shape_call,
)
from convtune._torch.layer import Layer
from convtune._vocabulary import BACKWARD_DATA, FORWARD, X, Y

_MOST_LAYERS = 2048
_layers: OrderedDict[Hashable, Layer] = OrderedDict()

_PLAIN = (Tensor, Parameter)
_is_compiling = torch.compiler.is_dynamo_compiling
_is_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_any_autocast = torch._C._is_any_autocast_enabled
_grad_enabled = torch.is_grad_enabled
_resolve = backends.resolve


def _has_memory(tensor: Tensor) -> bool:
    """False for the wrappers of torch's transforms, and for its symbolic zeros."""
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def _call_of(layer: Layer, resolved: Resolved) -> ops.Call:
    transposed = layer.geometry.transposed
    return ops.Call(
        BACKWARD_DATA if transposed else FORWARD,
        layer.shapes[X if transposed else Y],
        *layer.geometry,
        layer.channels_last,
        resolved.text,
        "",
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Layer,
        resolved: Resolved,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.layer, ctx.resolved = layer, resolved
        return layer.apply(input, weight, bias, resolved.policy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        layer, wanted = ctx.layer, ctx.needs_input_grad
        special = (
            _is_compiling()
            or _grad_enabled()
            or _dispatch_modes()
            or forward_ad._current_level >= 0
        )
        # Hooks on saved tensors, and FSDP, can change what comes back.
        if (
            not special
            and type(grad) is Tensor
            and _has_memory(grad)
            and layer.suits(input, weight)
        ):
            return (*layer.gradients(grad, input, weight, wanted, ctx.resolved.policy), None, None)
        call = _call_of(layer, ctx.resolved)
        if call.transposed:
            d_weight, d_input = ops.gradients(weight, input, call, grad, (wanted[1], wanted[0]))
        else:
            d_input, d_weight = ops.gradients(input, weight, call, grad, wanted)
        return d_input, d_weight, grad.sum(layer.bias_axes) if wanted[2] else None, None, None


# Skips the Python wrapper, which only handles the transforms that never come this way.
_apply = super(torch.autograd.Function, _Convolution).apply  # type: ignore[attr-defined]


def _autocast(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return tensor
    kind = tensor.device.type
    if (
        tensor.dtype == torch.float64
        or kind not in ("cpu", "cuda")
        or not torch.is_autocast_enabled(kind)
    ):
        return tensor
    return tensor.to(torch.get_autocast_dtype(kind))


def _key(input: Tensor, weight: Tensor, bias: Tensor | None, arguments: Any, name: str) -> Hashable:
    return (
        input.shape,
        input.stride(),
        input.dtype,
        input.device,
        weight.shape,
        weight.stride(),
        weight.dtype,
        weight.device,
        bias is None or (bias.shape, bias.dtype, bias.device),
        arguments,
        name,
    )


def layer_for(
    input: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple[Any, ...], name: str
) -> Layer | None:
    """None unless the tensors, just as they are, are ones that a layer can run."""
    try:
        if not (input.data_ptr() and weight.data_ptr()):
            return None
        key = _key(input, weight, bias, arguments, name)
        layer = _layers[key]
        _layers.move_to_end(key)
        return layer
    except KeyError:
        pass
    except TypeError:
        hashable = tuple(tuple(each) if isinstance(each, list) else each for each in arguments)
        return None if hashable == arguments else layer_for(input, weight, bias, hashable, name)
    except RuntimeError:
        return None

    shaped = (
        None
        if obstacle(input, weight, bias)
        else shape_call(input, weight, bias, Arguments(*arguments))
    )
    if shaped is None or any(shaped.missing_rows):
        return None
    g = shaped.geometry
    x_shape = shaped.output if g.transposed else input.shape
    # Sizes that overflow are refused here, before torch is asked anything about them.
    make_problem(FORWARD, 0, x_shape, weight.shape, g, False)
    channels_last = original.is_channels_last(input.detach(), weight.detach(), g)
    layer = _layers[key] = Layer(
        x_shape, weight.shape, g, input.dtype, input.device, channels_last, name
    )
    while len(_layers) > _MOST_LAYERS:
        _layers.popitem(last=False)
    return layer


def convolve(
    input: Any, weight: Any, bias: Any, arguments: tuple[Any, ...], options: str, name: str = ""
) -> Tensor:
    """`arguments` has the fields of `Arguments`."""
    if _is_compiling():
        return _convolve_compiled(input, weight, bias, Arguments(*arguments), options, name)
    if (
        type(input) in _PLAIN
        and type(weight) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and not (_is_transforming() or _dispatch_modes() or _is_tracing())
        and forward_ad._current_level < 0
    ):
        if _any_autocast():
            input, weight, bias = _autocast(input), _autocast(weight), _autocast(bias)
        if (layer := layer_for(input, weight, bias, arguments, name)) is not None:
            resolved = _resolve(options, layer.host)
            if _grad_enabled() and (
                weight.requires_grad
                or input.requires_grad
                or (bias is not None and bias.requires_grad)
            ):
                return _apply(input, weight, bias, layer, resolved)
            return layer.apply(input, weight, bias, resolved.policy)
        if input.dim() == arguments[0] + 1 and _is_runnable(
            input[None], weight, bias, Arguments(*arguments)
        ):
            return convolve(input.unsqueeze(0), weight, bias, arguments, options, name).squeeze(0)
    return _convolve_general(input, weight, bias, Arguments(*arguments), options, name)


def _is_runnable(input: Tensor, weight: Tensor, bias: Tensor | None, a: Arguments) -> bool:
    return not obstacle(input, weight, bias) and shape_call(input, weight, bias, a) is not None


def _is_foreign(tensor: Any) -> bool:
    """Whether a subclass, such as DTensor, has its own rules for torch's operators."""
    handler = type(tensor).__torch_dispatch__
    return handler is not Tensor.__torch_dispatch__ and not isinstance(tensor, FakeTensor)


def _convolve_general(
    input: Any, weight: Any, bias: Any, a: Arguments, options: str, name: str
) -> Tensor:
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if (
        _is_tracing()
        or torch.compiler.is_exporting()
        or any(isinstance(t, torch.fx.Proxy) for t in tensors)
    ):
        return call_torch(input, weight, bias, a)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        why = "an operand is not a tensor"
    elif any(map(_is_foreign, tensors)):
        why = "a tensor subclass has its own convolution"
    else:
        cast = [_autocast(tensor) for tensor in (input, weight, bias)]
        batched = (
            cast[0]
            if (why := obstacle(*cast)) or input.dim() != a.rank + 1
            else cast[0].unsqueeze(0)
        )
        if not why and (shaped := shape_call(batched, cast[1], cast[2], a)):
            host = isinstance(input, FakeTensor) or backends.backend_for(input.device).host
            text = options if isinstance(input, FakeTensor) else _resolve(options, host).text
            out = _through_operator(batched, cast[1], cast[2], shaped, text, name)
            return out if batched is cast[0] else out.squeeze(0)
    return leave_to_torch(lambda: call_torch(input, weight, bias, a), input, weight, why, name)


def _convolve_compiled(
    input: Tensor, weight: Tensor, bias: Any, a: Arguments, options: str, name: str
) -> Tensor:
    # Under torch.func, a compiled graph cannot differentiate a custom operator.
    if (
        torch.compiler.is_exporting()
        or _is_transforming()
        or _is_foreign(input)
        or _is_foreign(weight)
    ):
        return call_torch(input, weight, bias, a)
    input, weight, bias = _autocast(input), _autocast(weight), _autocast(bias)
    unbatched = input.dim() == a.rank + 1
    batched = input.unsqueeze(0) if unbatched else input
    shaped = None if obstacle(batched, weight, bias) else shape_call(batched, weight, bias, a)
    if shaped is None:
        return call_torch(input, weight, bias, a)
    out = _through_operator(batched, weight, bias, shaped, options, name)
    return out.squeeze(0) if unbatched else out


def _through_operator(
    input: Tensor, weight: Tensor, bias: Tensor | None, shaped: Shaped, options: str, name: str
) -> Tensor:
    g, rank = shaped.geometry, input.dim() - 2
    channels_last = rank > 1 and (
        suggest_memory_format(input) != torch.contiguous_format
        or suggest_memory_format(weight) != torch.contiguous_format
    )
    if shaped.missing_rows != (0,) * rank:
        input = F.pad(input, original.pads((0,) * rank, shaped.missing_rows))
    direction = BACKWARD_DATA if g.transposed else FORWARD
    call = ops.Call(direction, shaped.output, *g, channels_last, options, name)
    out = (
        ops.differentiable(weight, input, call)
        if g.transposed
        else ops.differentiable(input, weight, call)
    )
    if bias is None:
        return out
    bias = bias.view(-1, *(1,) * rank)
    # Under vmap the bias may have an axis that the output lacks.
    return out + bias if _is_transforming() else out.add_(bias)
