"""Drop-in subclasses of torch's convolution modules. They hold no native state."""

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn

from convtune._errors import like
from convtune._options import Options, OptionsLike, as_options, from_text, given, text_of
from convtune._torch.dispatch import convolve

_Base = nn.modules.conv._ConvNd if TYPE_CHECKING else object


class Tuned(_Base):  # type: ignore[misc, valid-type]
    """What all six have in common. It goes before torch's class among the bases."""

    __jit_unused_properties__ = ("options",)
    # Plain text, so that `convert` can set them without running `__init__`.
    _convtune_options = ""
    _convtune_name = ""

    def __init__(self, *args: Any, options: OptionsLike = None, **kwargs: Any) -> None:
        options = as_options(options)
        super().__init__(*args, **kwargs)
        self.options = options
        self._convtune_name = f"{type(self).__name__}({self.in_channels}, {self.out_channels})"

    @property
    def options(self) -> Options:
        return from_text(self._convtune_options)

    @options.setter
    def options(self, options: OptionsLike) -> None:
        self._convtune_options = text_of(as_options(options))

    def extra_repr(self) -> str:
        options = given(self.options)
        return super().extra_repr() + (f", options={options}" if options else "")


class TunedPlain(Tuned):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = 0
        arguments = (len(self.kernel_size), self.stride, padding, None, self.dilation, self.groups)
        return convolve(input, weight, bias, arguments, self._convtune_options, self._convtune_name)


class TunedTransposed(Tuned):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        if self.padding_mode != "zeros":
            raise like(ValueError)(
                f"Only `zeros` padding mode is supported for ConvTranspose{rank}d"
            )
        extra = self.output_padding
        if output_size is not None:
            extra = tuple(
                self._output_padding(
                    input,
                    output_size,
                    self.stride,
                    self.padding,
                    self.kernel_size,
                    rank,
                    self.dilation,
                )
            )
        arguments = (rank, self.stride, self.padding, extra, self.dilation, self.groups)
        return convolve(
            input, self.weight, self.bias, arguments, self._convtune_options, self._convtune_name
        )


class Conv1d(TunedPlain, nn.Conv1d):
    """`nn.Conv1d` within a workspace budget. It also takes `options`."""


class Conv2d(TunedPlain, nn.Conv2d):
    """`nn.Conv2d` within a workspace budget. It also takes `options`."""


class Conv3d(TunedPlain, nn.Conv3d):
    """`nn.Conv3d` within a workspace budget. It also takes `options`."""


class ConvTranspose1d(TunedTransposed, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` within a workspace budget. It also takes `options`."""


class ConvTranspose2d(TunedTransposed, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` within a workspace budget. It also takes `options`."""


class ConvTranspose3d(TunedTransposed, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` within a workspace budget. It also takes `options`."""


TUNED: dict[type, type] = {
    cls.__bases__[1]: cls
    for cls in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
