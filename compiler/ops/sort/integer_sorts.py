"""Stable argsorts of a row of integer keys: by counting ranks, by a bitonic network, or by radix.

The row's length decides which. Each is a function that takes the length at run time, so a program
holds it once however many sorts it has.

In the network, each lane first sorts its own column, which needs no shuffles. Columns are then
merged, so the e-th smallest of `rows` vectors ends in lane e // rows of vector e % rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.hlo.types import PRED, S32, S64, U32, U64
from compiler.lir.function import Function, Module
from compiler.lir.index import Index, IndexLike
from compiler.lir.memory import Pointer, View
from compiler.lir.value import POINTER, Value
from compiler.ops.traits import KernelBuilder

_LONGEST_RANKED = 64
_LONGEST_NETWORK = 8192  # beyond it, too few bits of the key fit beside an index
_MOVES_EACH = 2  # what repairing the network's order may cost before the radix sort takes over
_DIGIT_BITS = 8
_DIGITS, _BUCKETS = 32 // _DIGIT_BITS, 1 << _DIGIT_BITS

GROUP_BITS = 3  # a pass holds 2**3 vectors in registers, and so does three stages at once
GROUP = 1 << GROUP_BITS

Stages = Sequence[int]  # each compares the members of a group that differ in these bits

_SORT_A_GROUP = (1, 3, 1, 7, 2, 1)
_MERGE_A_GROUP = (4, 2, 1)


class KeyedRow:
    """Scratch memory for the keys of up to `capacity` elements."""

    def __init__(self, work: KernelBuilder, capacity: int, word_count: int) -> None:
        self._work, self._capacity, self._word_count = work, capacity, word_count
        self._words = work.scratch(S32, word_count, capacity + work.f.target.lanes(S32))

    def __setitem__(self, index: Index, words: Sequence[Value]) -> None:
        for number, word in enumerate(words):
            self._words[number, index] = word

    def order(self, count: Index) -> Pointer:
        """Emits the argsort of the first `count` keys, of which there is at least one."""
        f, length = self._work.f, self._work.f.value(count)
        buffer = self._work.scratch(S32, 4 * self._capacity + f.target.lanes(S32)).pointer
        stride = f.constant(S64, self._words.strides[0])

        def sorted_by(method: Callable[[_Sorter], None]) -> Value:
            function = f.module.shared(_define_sort, method, self._word_count)
            return f.call(function, self._words.pointer.address, stride, length, buffer.address)

        if count.low <= _LONGEST_RANKED:
            with f.when(length <= _LONGEST_RANKED):
                sorted_by(_Sorter.by_ranking)
        if count.high > _LONGEST_RANKED:
            pending = length > _LONGEST_RANKED
            if count.constant is not None and count.high <= _LONGEST_NETWORK:
                pending = ~sorted_by(_Sorter.by_network)
            with f.when(pending):
                sorted_by(_Sorter.by_radix)
        return buffer


def _define_sort(module: Module, method: Callable[[_Sorter], None], word_count: int) -> Function:
    with module.function(method.__name__, [POINTER, S64, S64, POINTER], PRED) as f:
        method(_Sorter(f, word_count))
        f.return_(True)
    return f


class _Sorter:
    """Emits a function that leaves the argsort in `buffer`, and returns whether it succeeded.

    `buffer` has four words for each element and one vector more. The keys too have a spare vector.
    """

    def __init__(self, f: Function, word_count: int) -> None:
        words, self.stride, count, buffer = f.parameters
        self.f, self.word_count, self.lanes = f, word_count, f.target.lanes(S32)
        self.words, self.buffer = Pointer(words, S32, invariant=True), Pointer(buffer, S32)
        self.count = Index.of(count, 1, 1 << 31)

    def word(self, number: IndexLike) -> Pointer:
        return self.words + self.f.value(number) * self.stride

    def indices(self, first: Index) -> Value:
        return self.f.constants(S32, range(self.lanes)) + self.f.value(first).cast(S32)

    def precedes(self, a: IndexLike, b: IndexLike, on_a_tie: Value) -> Value:
        for keys in map(self.word, reversed(range(self.word_count))):
            on_a_tie = (keys[a] < keys[b]) | (keys[a].eq(keys[b]) & on_a_tie)
        return on_a_tie

    def by_ranking(self) -> None:
        """Ranks each element by counting the elements that come before it."""
        f, ranks = self.f, self.buffer + self.count
        with f.loop(0, self.count, self.lanes) as first:
            mine = first + Index.lane(self.lanes)
            earlier = f.variable(f.constant(S32, 0, self.lanes))
            with f.loop(self.count) as other:
                wins_a_tie = f.value(other).cast(S32) < self.indices(first)
                earlier.set(earlier.get() + self.precedes(other, mine, wins_a_tie).cast(S32))
            ranks[mine] = earlier.get()
        with f.loop(self.count) as i:
            self.buffer[ranks[i]] = f.value(i).cast(S32)

    def by_network(self) -> None:
        """Sorts words of a key's top bits above its index, then repairs what those bits missed."""
        f, count, lanes = self.f, self.f.value(self.count), self.lanes
        bits = _bit_length((count - 1).max(GROUP * lanes - 1))
        rows = (count.like(1) << bits) >> lanes.bit_length() - 1
        items = (self.buffer + (count + (lanes - 1) & -lanes)).cast(U32)
        with f.loop(count / lanes, rows) as row:
            items[row * lanes + Index.lane(lanes)] = U32.highest
        least, shift = self._key_range(32 - bits)
        with f.loop(0, count, lanes) as first:
            top = (self._leading_words(first) - least >> shift).cast(U32) << bits.cast(U32)
            indices = self.indices(first)
            item = (indices < count.cast(S32)).select(top | indices.bitcast(U32), U32.highest)
            items[first + Index.lane(lanes)] = item
        sort_vectors(f, items, rows)
        self._repair_order(items, rows, rows * lanes - 1)

    def _leading_words(self, first: Index) -> Value:
        """Loads the first two words of a vector of keys, as unsigned integers."""
        at = first + Index.lane(self.lanes)
        words = [
            (self.word(n)[at] ^ S32.lowest).bitcast(U32) for n in range(min(2, self.word_count))
        ]
        return words[0] if len(words) == 1 else words[0].cast(U64) << 32 | words[1].cast(U64)

    def _key_range(self, bits: Value) -> tuple[Value, Value]:
        """The least key, and the shift that leaves `bits` of each key's distance from it."""
        f, start = self.f, self._leading_words(Index())
        least, greatest = f.variable(start), f.variable(start)
        with f.loop(0, self.count, self.lanes) as first:
            start_inside = f.value(first).min(f.value(self.count - self.lanes))
            keys = self._leading_words(Index.of(start_inside))
            least.set(least.get().min(keys))
            greatest.set(greatest.get().max(keys))
        low, high = _reduce_lanes(least.get(), Value.min), _reduce_lanes(greatest.get(), Value.max)
        return low, (_bit_length((high - low).cast(S64)) - bits).max(0).cast(low.type)

    def _repair_order(self, items: Pointer, rows: Value, mask: Value) -> None:
        """An insertion sort of the network's order, which gives up if that is far from right."""
        f, order, no = self.f, self.buffer, self.f.constant(PRED, False)
        budget = f.variable(f.value(self.count * _MOVES_EACH))
        last = f.variable(items[0].cast(S64) & mask)
        with f.loop(self.lanes) as lane:
            start = Index.of(f.value(lane) * rows)
            with f.loop(f.value(self.count - start).min(rows)) as row:
                index, previous = items[row * self.lanes + lane].cast(S64) & mask, last.get()
                order[start + row] = index.cast(S32)
                last.set(index)
                with f.when(self.precedes(index, previous, no), rarely=True):
                    last.set(previous)
                    budget.set(budget.get() - self._insert(index, f.value(start + row)))
                    with f.when(budget.get() < 0):
                        f.return_(False)

    def _insert(self, index: Value, end: Value) -> Value:
        """Moves `index` back from the end of the order to where it belongs. Returns how far."""
        f, order, hole = self.f, self.buffer, self.f.variable(end)
        with f.repeat() as moves:
            order[hole.get()] = order[hole.get() - 1]
            hole.set(hole.get() - 1)
            moves.exit_if(hole.get().eq(0))
            moves.exit_if(~self.precedes(index, order[hole.get() - 1], f.constant(PRED, False)))
        order[hole.get()] = index.cast(S32)
        return end - hole.get()

    def by_radix(self) -> None:
        """An LSD radix sort.

        An item is a word of the key above the element's index. Items move between two buffers.
        """
        f, count, items = self.f, self.count, self.buffer.cast(U64)
        table = Pointer.on_stack(f, U32, (_BUCKETS + 1) * _DIGITS)
        edges = View.row_major(table, (_BUCKETS + 1, _DIGITS))
        held = f.variable(f.constant(S64, 0))  # where the buffer with the items begins
        if self.word_count > 1:
            with f.loop(count) as i:
                items[i] = f.value(i).bitcast(U64)
        with f.loop(self.word_count) as turn:
            self._count_digits(self.word(self.word_count - 1 - turn), items + held.get(), edges)
            with f.loop(_DIGITS) as digit:
                source, other = items + held.get(), f.value(count) - held.get()
                bucket = _digit(source[0], digit)
                filled = (edges[bucket + 1, digit] - edges[bucket, digit]).cast(S64)
                with f.when(~filled.eq(f.value(count))):  # a digit that all share orders nothing
                    self._distribute(source, items + other, edges, digit)
                    held.set(other)
        with f.loop(count) as i:
            self.buffer[i] = (items + held.get())[i].cast(S32)

    def _count_digits(self, keys: Pointer, items: Pointer, edges: View) -> None:
        """Puts a new word in each item, and finds where each digit's buckets begin."""
        f, digits = self.f, Index.lane(_DIGITS)
        edges.pointer.clear((_BUCKETS + 1) * _DIGITS)
        with f.loop(self.count) as i:
            index = f.value(i).bitcast(U64) if self.word_count == 1 else items[i] & U32.highest
            items[i] = item = (keys[index] ^ S32.lowest).bitcast(U32).cast(U64) << 32 | index
            for digit in range(_DIGITS):
                edges[Index.of(_digit(item, Index(digit))) + 1, digit] += 1
        total = f.variable(f.constant(U32, 0, _DIGITS))
        with f.loop(1, _BUCKETS + 1) as bucket:
            total.set(total.get() + edges[bucket, digits])
            edges[bucket, digits] = total.get()

    def _distribute(self, source: Pointer, target: Pointer, edges: View, digit: Index) -> None:
        with self.f.loop(self.count) as i:
            item = source[i]
            index = edges[_digit(item, digit), digit]
            edges[_digit(item, digit), digit] = index + 1
            target[index] = item


def _digit(item: Value, number: Index) -> Value:
    return item >> item.f.value(32 + number * _DIGIT_BITS).bitcast(U64) & _BUCKETS - 1


def _bit_length(x: Value) -> Value:
    return 64 - x.f.call_pure("llvm.ctlz.i64", S64, 1, x, x.f.constant(PRED, False))


def _reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.lanes // 2) > 0:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def sort_vectors(f: Function, buffer: Pointer, rows: Value) -> None:
    """Emits the sort of `rows` vectors. `rows` is a power of two, and at least `GROUP`."""
    lanes, merge = f.target.lanes(U32), f.module.shared(_merge_columns)
    _pass(f, buffer, rows, rows.like(1), rows.like(GROUP), _SORT_A_GROUP)
    block = f.variable(rows.like(GROUP))
    with f.repeat() as levels:
        levels.exit_if(block.get() >= rows)
        block.set(block.get() * 2)
        f.call(merge, buffer.address, rows, block.get())
    for level in range(1, lanes.bit_length()):
        _merge_lanes(f, buffer, rows, 1 << level)
        f.call(merge, buffer.address, rows, rows)


def _merge_columns(module: Module) -> Function:
    """Defines the merge of each bitonic `block` of rows. Blocks ascend and descend in turn."""
    with module.function("merge", [POINTER, S64, S64]) as f:
        buffer, rows, block = f.parameters
        span = f.variable(block)
        with f.repeat() as passes:
            # The last pass may repeat a stage, which changes nothing.
            stride = (span.get() >> GROUP_BITS).max(1)
            _pass(f, Pointer(buffer, U32), rows, stride, block, _MERGE_A_GROUP)
            span.set(stride)
            passes.exit_if(stride.eq(1))
    return f


def _compare_exchange(a: Value, b: Value) -> tuple[Value, Value]:
    return a.intrinsic("umin", b), a.intrinsic("umax", b)


def _pass(
    f: Function, buffer: Pointer, rows: Value, stride: Value, block: Value, stages: Stages
) -> None:
    """Runs stages on groups of rows `stride` apart. A falling group is stored backwards."""
    lanes = f.target.lanes(U32)
    lane, step = Index.lane(lanes), stride * lanes
    with f.loop(Index.of(rows >> GROUP_BITS, 1)) as group:
        offset = f.value(group) & stride - 1
        row = (f.value(group) - offset << GROUP_BITS) + offset
        first = buffer + row * lanes
        vectors = [(first + step * n)[lane] for n in range(GROUP)]
        for bits in stages:
            for n in range(GROUP):
                if n < n ^ bits:
                    vectors[n], vectors[n ^ bits] = _compare_exchange(vectors[n], vectors[n ^ bits])
        falls = (row & block).ne(0)
        target, onward = first + falls.select(step * (GROUP - 1), 0), falls.select(-step, step)
        for vector in vectors:
            target[lane] = vector
            target += onward


def _merge_lanes(f: Function, buffer: Pointer, rows: Value, width: int) -> None:
    """The stages across lanes that start to merge sorted runs into runs of `width` columns."""
    lanes = f.target.lanes(U32)

    def swap_lanes(x: Value, bits: int) -> Value:
        return x.shuffle([n ^ bits for n in range(lanes)])

    def by_bit(low: Value, high: Value, bit: int) -> Value:
        return low.shuffle([n + lanes if n & bit else n for n in range(lanes)], high)

    with f.loop(Index.of(rows >> 1, 1)) as row:
        places = [(r * lanes + Index.lane(lanes)) for r in (row, Index.of(rows) - 1 - row)]
        low, high = _compare_exchange(buffer[places[0]], swap_lanes(buffer[places[1]], width - 1))
        pair = by_bit(low, high, width // 2), swap_lanes(by_bit(high, low, width // 2), width - 1)
        for place, x in zip(places, pair):
            for level in reversed(range(width.bit_length() - 2)):
                x = by_bit(*_compare_exchange(x, swap_lanes(x, 1 << level)), 1 << level)
            buffer[place] = x
