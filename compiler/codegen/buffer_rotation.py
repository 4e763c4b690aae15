"""Turns the rings of a `Loop`. Their slots are in tables, so that code does not grow with them."""

from __future__ import annotations

from compiler.hlo.types import S32, S64, U8
from compiler.lir.function import Function, Module
from compiler.lir.index import Index
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER


def swap(module: Module) -> Function:
    """`swap(frame, slots, pairs)` exchanges the buffers of each pair of slots, in order."""

    def define() -> Function:
        with module.function("swap", [POINTER, POINTER, S64]) as f:
            frame, slots = map(Pointer, f.parameters, (POINTER, S32))
            with f.loop(f.parameters[2]) as pair:
                _swap(frame, slots, pair * 2)
        return f

    return module.shared("swap", define)


def bring_home(module: Module) -> Function:
    """`bring_home(frame, slots, count, nbytes, trips)` turns a ring on to where it began.

    The values go along, since the spare buffer is free for other uses once the loop is over.
    """

    def define() -> Function:
        with module.function("bring_home", [POINTER, POINTER, S64, S64, S64]) as f:
            frame, slots = map(Pointer, f.parameters, (POINTER, S32))
            count, nbytes, trips = f.parameters[2:]
            with f.loop((count - trips % count) % count):
                with f.loop(1, count) as back:
                    n = Index.of(count) - back
                    later, earlier = (Pointer(frame[slots[at]], U8) for at in (n, n - 1))
                    later.copy_from(earlier, nbytes)
                with f.loop(count - 1) as n:
                    _swap(frame, slots, n)
        return f

    return module.shared("bring_home", define)


def _swap(frame: Pointer, slots: Pointer, first: Index) -> None:
    one, other = slots[first], slots[first + 1]
    frame[one], frame[other] = frame[other], frame[one]
