"""Makes traced arrays that share their elements with another, as NumPy's views do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.strides import normalized
from replica.frontend.tracer.variables import Read, ViewLink, Write, instruction_of, is_scalar


def view_of(
    base: Traced,
    read: Read,
    write: Write | None,
    strides: Sequence[int],
    key: object = NotImplemented,
) -> Tensor:
    """`read(base)`, which sees later changes to the base, and passes on its own by `write`."""
    contents = instruction_of(read(base))
    if is_scalar(base):
        return Traced(contents)
    strides = normalized(strides, contents.shape.dims)
    return Traced(contents, view=ViewLink(base, read, write, key), strides=strides)


def scattering(read: Read) -> Write:
    """The `write` of a view whose `read` only picks elements, in any pattern."""

    def write(base: Tensor, new: Tensor) -> Traced:
        places = read(np.arange(base.size, like=base).reshape(base.shape))
        written: Traced = base.flatten().at[places].set(new).reshape(base.shape)
        return written

    return write
