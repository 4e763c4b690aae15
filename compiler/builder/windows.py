"""Turns a builder method's sizes, strides, padding and dilations into a window."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.builder.arguments import WindowPadding
from compiler.hlo.attributes import WindowDimension
from compiler.hlo.op import Op
from compiler.ops.window import dilated, same_padding, windowed_dims


def make_window(
    op: Op,
    dims: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int] | None,
    padding: WindowPadding,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> tuple[WindowDimension, ...]:
    """A window over `dims`. Strides and dilations that are left out are all 1."""
    ones = (1,) * len(dims)
    columns = {
        "sizes": sizes,
        "strides": strides or ones,
        "base dilations": base_dilation or ones,
        "window dilations": window_dilation or ones,
    }
    for what, column in columns.items():
        if len(column) != len(dims):
            raise op.error(f"a window over {tuple(dims)} needs {len(dims)} {what}, got {column}")
    bare = [
        WindowDimension(size, stride, base_dilation=base, window_dilation=own)
        for size, stride, base, own in zip(*columns.values())
    ]
    windowed_dims(op, dims, bare)
    pairs = _pairs(op, dims, bare, padding)
    return tuple(w._replace(low=low, high=high) for w, (low, high) in zip(bare, pairs))


def _pairs(
    op: Op, dims: Sequence[int], window: Sequence[WindowDimension], padding: WindowPadding
) -> Sequence[Sequence[int]]:
    if padding == "VALID":
        return [(0, 0)] * len(dims)
    if padding == "SAME":
        return [
            same_padding(dilated(n, w.base_dilation), dilated(w.size, w.window_dilation), w.stride)
            for n, w in zip(dims, window)
        ]
    if isinstance(padding, str) or [len(pair) for pair in padding] != [2] * len(dims):
        raise op.error(
            f'the padding must be "VALID", "SAME" or {len(dims)} (low, high) pair(s), '
            f"got {padding!r}"
        )
    return padding
