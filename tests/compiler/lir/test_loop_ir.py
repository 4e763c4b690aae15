import ctypes
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler import background
from compiler.errors import FailedPreconditionError
from compiler.hlo.types import F16, F32, S64, STANDARD_TYPES, U16, U64
from compiler.lir import float16, llvm
from compiler.lir.function import Module
from compiler.lir.index import Index, delinearise, linearise
from compiler.lir.memory import Pointer
from compiler.lir.target import host_target, target_named
from compiler.lir.value import POINTER


def run(write, *arrays, target=None):
    module = Module(target or host_target())
    with module.function("main", [POINTER] * len(arrays), export=True) as f:
        write(f, *f.parameters)
    library = llvm.load(llvm.emit_object(module), ["main"])
    main = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(library["main"])
    main(*(a.ctypes.data for a in arrays))


@pytest.mark.parametrize("type", STANDARD_TYPES, ids=str)
def test_vectors_load_at_any_stride(type):
    cases = [(lanes, stride) for lanes in (1, 2, 3, 8) for stride in (-3, -1, 0, 1, 2, 3, 4, 5)]
    x = (np.arange(100) % (3 if type.name == "pred" else 100)).astype(type.dtype)
    out = np.zeros((len(cases), 8), type.dtype)

    def write(f, source, result):
        for row, (lanes, stride) in enumerate(cases):
            value = Pointer(source, type)[Index.lane(lanes) * stride + 50]
            Pointer(result, type)[Index.lane(lanes) + 8 * row] = value

    run(write, x, out)
    for row, (lanes, stride) in zip(out, cases):
        np.testing.assert_array_equal(row[:lanes], x[50 + np.arange(lanes) * stride])


@pytest.mark.parametrize("type", [t for t in STANDARD_TYPES if t.is_integer], ids=str)
def test_vectors_load_from_a_vector_of_indices(type):
    x, widths = np.arange(256, dtype=np.float32), (2, 3, 4, 8, 16)
    low = -128 if type.is_signed else 0
    indices = np.linspace(low + 255, low, 16).astype(type.dtype)
    out = np.zeros((2, len(widths), 16), np.float32)

    def write(f, source, given, result):
        for row, lanes in enumerate(widths):
            index = Pointer(given, type)[Index.lane(lanes)]
            cases = Index.of(index, low, low + 255) - low, Index.of(index.max(0), 0, 255)
            for case, at in enumerate(cases):
                first = 16 * (case * len(widths) + row)
                Pointer(result, F32)[Index.lane(lanes) + first] = Pointer(source, F32)[at]

    run(write, x, indices, out)
    for rows, expected in zip(out, (indices.astype(int) - low, np.maximum(indices, 0))):
        for row, lanes in zip(rows, widths):
            np.testing.assert_array_equal(row[:lanes], expected[:lanes])


def test_loops_branches_and_variables():
    out = np.zeros(1, np.int64)

    def write(f, result):
        total = f.variable(f.constant(S64, 0))
        with f.loop(7) as i, f.loop(i, 5, 2) as j:
            with f.when(f.value(j) > 1):
                total.set(total.get() + f.value(i * 10 + j))
        with f.loop(0):
            total.set(-1)
        Pointer(result, S64)[0] = total.get()

    run(write, out)
    assert out[0] == sum(10 * i + j for i in range(7) for j in range(i, 5, 2) if j > 1)


def test_halves_convert_without_hardware_help():
    bits = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        nudged = bits.view(np.float16).astype(np.float32) * np.float32(1 + 2**-11)
        rounded = nudged.astype(np.float16)
    wide, narrow = np.zeros(1 << 16, np.float32), np.zeros(1 << 16, np.float16)

    def write(f, bits, nudged, wide, narrow):
        with f.loop(0, 1 << 16, 4) as i:
            at = i + Index.lane(4)
            Pointer(wide, F32)[at] = float16.widen(Pointer(bits, U16)[at], F16)
            Pointer(narrow, F16)[at] = Pointer(nudged, F32)[at]

    target = target_named("x86-64") if host_target().is_x86 else None
    run(write, bits, nudged, wide, narrow, target=target)
    np.testing.assert_array_equal(wide, bits.view(np.float16).astype(np.float32))
    np.testing.assert_array_equal(narrow, rounded)


def test_an_undefined_symbol_is_an_error_when_loading():
    with pytest.raises(FailedPreconditionError, match="cannot load"):
        run(lambda f: f.call("no_such_function_anywhere"))


def module_in_parts():
    """A chain of functions that share a table and a counter, with a part for each of those."""
    target = host_target()
    module = Module(replace(target, tuning=target.tuning._replace(min_module_part_characters=1)))
    table, counter, previous = module.table(np.arange(5) ** 2), module.static("counter", 8), None
    for number in range(5):
        with module.function("step", [], scalar=number == 2) as f:
            if previous:
                f.call(previous)
            total = Pointer(f.address_of(counter), S64)
            total[0] = total[0] * 100 + Pointer(f.address_of(table), S64)[number]
        previous = f
    with module.function("main", [], S64, export=True) as f:
        f.call(f.address_of(previous.symbol))
        f.return_(Pointer(f.address_of(counter), S64)[0])
    return module


def test_the_parts_of_a_module_link_together():
    code = llvm.emit_object(module_in_parts())
    assert code.count(b"\x7fELF") == 8
    library = llvm.load(code, ["main"])
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(library["main"])() == 1_04_09_16


def test_a_module_has_the_same_code_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with_threads = llvm.emit_object(module_in_parts())
    llvm._recent.clear()
    background._helpers.join()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert llvm.emit_object(module_in_parts()) == with_threads


steps = st.lists(st.tuples(st.sampled_from("+*/%"), st.integers(1, 12)), max_size=6)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(steps, steps)
def test_index_algebra_agrees_with_integers(first, second):
    def apply(x, steps):
        for symbol, n in steps:
            x = {"+": x + (n - 6), "*": x * (n - 3), "/": x // n, "%": x % n}[symbol]
        return x

    def both(x):
        return apply(apply(x, first) + x * 4, second)

    index = both(Index.lane(24))
    expected = [both(n) for n in range(24)]
    assert [index.in_lane(n).constant for n in range(24)] == expected
    assert index.low <= min(expected) and max(expected) <= index.high


def test_a_reshape_and_its_inverse_cancel():
    flat = Index.lane(210)
    assert linearise(delinearise(flat, (2, 3, 5, 7)), (2, 3, 5, 7)) == flat


def test_cycles_on_aarch64_read_the_virtual_counter_which_needs_no_privilege():
    module = Module(target_named("aarch64"))
    with module.function("cycles", [], U64, export=True) as f:
        f.return_(f.cycles())
    assert (0xD53BE040).to_bytes(4, "little") in llvm.emit_object(module)  # mrs x0, CNTVCT_EL0
