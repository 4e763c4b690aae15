"""Lends a table to the replicas of one host, so that they gather their own rows of it."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.hlo.shape import Shape
from compiler.hlo.values import as_host_value
from replica.client.devices.logical_device import DeviceEpoch
from replica.data.columns import LentTable
from replica.data.streams import Stream
from replica.data.tables import Table
from replica.protocol.packing import packing_of

MAX_LENT_BYTES = 256 << 20
_MIN_EPOCHS = 3  # the first is fed as usual, and the copy costs about as much as feeding another


class SharedTable:
    """One copy of the columns in shared memory, made once a run has begun to repeat them."""

    def __init__(self, source: Table | Stream, shares_memory: bool) -> None:
        self._table: Table | None = None
        if shares_memory and isinstance(source, Table) and _is_worthwhile(source):
            self._table = source
        self._steps_fed = 0
        self._residence: DeviceEpoch | None = None
        self._tables: Sequence[LentTable] = ()

    @property
    def is_made(self) -> bool:
        return bool(self._tables)

    def tables_for(self, residence: DeviceEpoch, steps: int) -> Sequence[LentTable]:
        """The lent columns for these further steps, or nothing if the rows are to be sent."""
        self._steps_fed += steps
        table = self._table
        if table and self._steps_fed > table.steps_per_epoch and residence is not self._residence:
            self._copy(table, residence)
        return self._tables

    def _copy(self, table: Table, residence: DeviceEpoch) -> None:
        rows = (row.with_dims((table.rows, *row.dims)) for row in table.schema.rows)
        packing = packing_of(Shape.tuple_of(*rows))
        self._block = block = residence.device.allocator.allocate(packing.nbytes)
        with residence.access(0).writing(block.offset, packing.nbytes) as target:
            views = packing.views(target)
            for view, column in zip(views, table.columns):
                view[...] = as_host_value(column)
        self._residence = residence
        self._tables = [(view, block.offset + at) for view, at in zip(views, packing.offsets)]


def _is_worthwhile(table: Table) -> bool:
    repeats = table.epochs is None or table.epochs >= _MIN_EPOCHS
    fits = 0 < sum(column.nbytes for column in table.columns) <= MAX_LENT_BYTES
    return repeats and fits and not table.files
