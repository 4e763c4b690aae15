"""A convolution's dimension labels, as one order of axes for each array."""

from __future__ import annotations

from compiler.hlo.attributes import ConvolutionDimensions

Order = tuple[int, ...]


def orders(labels: ConvolutionDimensions) -> tuple[Order, Order, Order]:
    """Input and output axes as (batch, feature, *spatial), the kernel's as (in, out, ...)."""
    return (
        (labels.input_batch, labels.input_feature, *labels.input_spatial),
        (labels.kernel_input_feature, labels.kernel_output_feature, *labels.kernel_spatial),
        (labels.output_batch, labels.output_feature, *labels.output_spatial),
    )


def labelled(input: Order, kernel: Order, output: Order) -> ConvolutionDimensions:
    """The inverse of `orders`."""
    parts = ((order[0], order[1], order[2:]) for order in (input, kernel, output))
    return ConvolutionDimensions._make(field for part in parts for field in part)
