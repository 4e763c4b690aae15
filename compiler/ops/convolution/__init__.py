"""Convolution of any rank and layout, with groups, strides, padding and both dilations."""

from compiler.ops.convolution.labels import labelled, orders
from compiler.ops.convolution.record import convolution

__all__ = ["convolution", "labelled", "orders"]
