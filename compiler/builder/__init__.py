"""The builder, which has a method for each operation. Each file holds one family of methods."""

from compiler.builder.communication import CommunicationMethods
from compiler.builder.elementwise import ElementwiseMethods
from compiler.builder.functional import FunctionalMethods
from compiler.builder.movement import MovementMethods
from compiler.builder.numerical import NumericalMethods

__all__ = ["Builder"]


class Builder(
    ElementwiseMethods, MovementMethods, FunctionalMethods, NumericalMethods, CommunicationMethods
):
    """Builds a computation, one operation at a time.

    Each method checks its operands at once, remembers the caller's file and line for errors and
    profiles, and returns an instruction with a `shape`. Feeds, channels and collectives run in
    the order in which they were added, whether or not the result depends on them.

        b = Builder("axpy")
        x, y = (b.parameter(n, Shape(np.float32, (4,))) for n in range(2))
        computation = b.build(b.add(b.multiply(x, 2), y))
    """
