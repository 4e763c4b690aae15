"""The Fourier transforms, against NumPy's in double precision."""

import numpy as np
import pytest
from routines import built, check, check_gradient, normal

from compiler.errors import InvalidArgumentError
from compiler.ops.fft import fft
from compiler.ops.movement import sliced


def all_four(lengths):
    return lambda z, x, half: [
        fft(operand, fft_type=kind, fft_length=lengths)
        for kind, operand in (("FFT", z), ("IFFT", z), ("RFFT", x), ("IRFFT", half))
    ]


def operands(dtype, dims):
    z = normal(dtype, *dims)
    return z, z.real.copy(), z[..., : dims[-1] // 2 + 1].copy()


def check_all_four(dtype, batch, lengths):
    arguments, axes = operands(dtype, batch + lengths), range(-len(lengths), 0)
    z, x, half = (a.astype(np.result_type(a, float)) for a in arguments)
    pairs = (np.fft.fftn, z), (np.fft.ifftn, z), (np.fft.rfftn, x), (np.fft.irfftn, half)
    expected = [transform(a, lengths, axes) for transform, a in pairs]
    check(built(all_four(lengths), *arguments), arguments, expected, ulps=8)


@pytest.mark.parametrize(
    ("dtype", "batch", "lengths"),
    [
        (np.complex64, (), (1,)),
        (np.complex64, (9,), (2,)),
        (np.complex64, (3,), (7,)),
        (np.complex64, (9,), (33,)),
        (np.complex64, (17,), (64,)),
        (np.complex128, (5,), (130,)),
        (np.complex64, (2,), (19,)),
        (np.complex64, (2,), (37,)),
        (np.complex128, (), (202,)),
        (np.complex64, (), (10000,)),
        (np.complex64, (2,), (10, 15)),
        (np.complex128, (), (9, 4, 3)),
        (np.complex64, (), (128, 2)),
        (np.complex64, (9,), (10,)),
        (np.complex128, (), (6,)),
    ],
)
def test_transforms_match_numpy(dtype, batch, lengths):
    check_all_four(dtype, batch, lengths)


def test_very_long_transforms_call_numpy(monkeypatch):
    monkeypatch.setattr("compiler.ops.fft._LONGEST_GENERATED", 4)
    check_all_four(np.complex64, (2,), (6, 9))


def test_a_row_does_not_disturb_its_neighbours():
    x = normal(np.float32, 9, 16)
    x[::2] = np.nan
    body = built(lambda x: sliced(fft(x, fft_type="RFFT", fft_length=(16,)), 0, 1, 9, 2), x)
    check(body, [x], np.fft.rfft(x[1::2]), ulps=8)


@pytest.mark.parametrize("lengths", [(6,), (7,), (3, 4)])
def test_gradients_match_differences(lengths):
    check_gradient(all_four(lengths), *operands(np.complex128, (2, *lengths)))


@pytest.mark.parametrize(
    ("kind", "lengths", "message"),
    [
        ("DCT", (8,), "must be one of"),
        ("RFFT", (8,), "takes f32 or f64"),
        ("FFT", (9,), r"takes the dimensions \(9,\)"),
        ("IRFFT", (8,), r"takes the dimensions \(5,\)"),
        ("FFT", (), "1 to rank"),
    ],
)
def test_bad_transforms_are_refused(kind, lengths, message):
    with pytest.raises(InvalidArgumentError, match=message):
        built(lambda z: fft(z, fft_type=kind, fft_length=lengths), np.zeros(8, complex))
