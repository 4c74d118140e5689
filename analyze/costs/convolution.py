"""FLOPs of one convolution, from its input shapes."""

from math import prod

from analyze.costs.matrix import MatrixCost, MatrixFormula, in_bytes
from analyze.model.inputs import Inputs


class Convolution(MatrixFormula, kw_only=True, frozen=True):
    """The image is [batch, channels, *sides] and the weight [out, in per group, *kernel]."""

    work_class = "convolution"
    image: int = 0
    weight: int = 1
    stride: int
    padding: int
    dilation: int
    transposed: int | None = None
    output_padding: int | None = None
    groups: int | None = None

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        image, weight = inputs.shape(self.image), inputs.shape(self.weight)
        axes = len(weight) - 2
        strides, paddings, dilations = (
            _for_each_axis(inputs.integers(position), axes) for position in (self.stride, self.padding, self.dilation)
        )
        if axes < 1 or len(image) != len(weight) or not (strides and paddings and dilations) or min(strides) < 1:
            return None
        batch, channels, *sides = image
        if inputs.value(self.transposed) == "True":  # the weight is applied at each input position
            positions = batch * prod(sides)
            extras = _for_each_axis(inputs.integers(self.output_padding), axes) or [0] * axes
            grown = map(_transposed_side, sides, weight[2:], strides, paddings, dilations, extras)
            written = batch * prod(grown) * weight[1] * (inputs.integer(self.groups) or 1)
        else:
            positions = batch * prod(map(_output_side, sides, weight[2:], strides, paddings, dilations))
            written = positions * weight[0]
        flops = 2 * positions * prod(weight)
        width = weight[1] if channels > 1 else None  # so that 1 means depthwise, and not a grey picture
        moved = in_bytes(prod(image) + prod(weight) + written, inputs.dtype(0))
        return MatrixCost(flops, flops, moved, width=width)


class ConvolutionBackward(MatrixFormula, kw_only=True, frozen=True):
    """The gradient of the image and that of the weight each cost as much as forward."""

    work_class = "convolution"
    gradient: int = 0
    image: int = 1
    weight: int = 2
    transposed: int
    output_mask: int  # which gradients are wanted: of the image, the weight and the bias

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        gradient, image, weight = (inputs.shape(position) for position in (self.gradient, self.image, self.weight))
        wanted = inputs.flags(self.output_mask)
        if not (gradient and image and weight and wanted):
            return None
        visited = image if inputs.value(self.transposed) == "True" else gradient
        gradients = sum(wanted[:2])
        flops = gradients * 2 * visited[0] * prod(visited[2:]) * prod(weight)
        moved = in_bytes(gradients * (prod(gradient) + prod(image) + prod(weight)), inputs.dtype(0))
        return MatrixCost(flops, flops, moved)


def _for_each_axis(numbers: list[int], axes: int) -> list[int] | None:
    if len(numbers) == 1:
        return numbers * axes
    return numbers if len(numbers) == axes else None


def _output_side(side: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    return (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def _transposed_side(side: int, kernel: int, stride: int, padding: int, dilation: int, extra: int) -> int:
    return (side - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1
