"""docs/numpy.md is true, and the front end covers the array API standard."""

import functools
import re
from pathlib import Path

import numpy as np

import replica
from replica.frontend.tracer.overrides import IMPLEMENTATIONS

MANUAL = (Path(__file__).parents[3] / "docs" / "numpy.md").read_text()
NAMES = {name[3:] for name in IMPLEMENTATIONS if name.startswith("np.")}

# Version 2024.12, without the functions that take no array or whose result's shape is not static.
STANDARD = """abs acos acosh add all any argmax argmin argsort asin asinh astype atan atan2 atanh
    bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    broadcast_arrays broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero
    cumulative_prod cumulative_sum diff divide empty_like equal exp expand_dims expm1 flip floor
    floor_divide full_like greater greater_equal hypot imag isfinite isinf isnan less less_equal
    linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul
    matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply negative nextafter
    not_equal ones_like permute_dims positive pow prod real reciprocal remainder repeat reshape
    result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack std
    subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc unstack var vecdot
    where zeros_like"""
EXTENSIONS = {
    "linalg": """cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power
        matrix_rank matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot
        vector_norm""",
    "fft": "fft fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftn",
}


def test_the_manual_lists_exactly_the_supported_functions():
    table = MANUAL.partition("| Family | Functions |")[2]
    assert set(re.findall(r"`([\w.]+)`", table)) == NAMES


def test_every_supported_function_is_numpys_and_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("numpy/*.py"))
    for name in NAMES:
        assert callable(functools.reduce(getattr, name.split("."), np))
        word = name.removeprefix("ufunc.")
        assert re.search(rf"\b{word}\b", tests), f"np.{name} has no test"


def test_the_array_api_standard_is_covered():
    wanted = {getattr(np, name).__name__ for name in STANDARD.split()}
    wanted |= {f"{module}.{name}" for module, names in EXTENSIONS.items() for name in names.split()}
    assert wanted <= NAMES


def test_a_traced_array_shows_only_numpys_members_and_at():
    assert {name for name in dir(replica.Traced) if name[0] != "_"} - set(dir(np.ndarray)) == {"at"}


def test_the_examples_run():
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), names)
    np.testing.assert_allclose(names["shared"], np.full((2, 3), 0.16), rtol=1e-6)
