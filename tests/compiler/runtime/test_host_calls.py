import numpy as np
import pytest
from compiled import traced
from evaluation import evaluate

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.ops.host_call import python_callback
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram

X = np.arange(3, dtype=np.float32)
CALLING = traced(lambda x: python_callback(x, index=1, shape=x.shape) + x, X)


def call_with(callback):
    return LoadedProgram(compile_program(CALLING), [None, callback]).call(X)[0]


def test_a_callback_may_write_to_its_operands():
    np.testing.assert_array_equal(call_with(lambda x: np.multiply(x, 2, out=x)), 3 * X)


@pytest.mark.parametrize("result", [X.astype(np.float64), X[:1], (X, X)])
def test_a_callback_result_is_never_cast_or_broadcast(result):
    with pytest.raises(InvalidArgumentError, match=r"expected it to return \(f32\[3\]\)"):
        call_with(lambda x: result)


def test_a_callback_without_its_function_says_what_to_do():
    with pytest.raises(UnimplementedError, match=r"use replica\.jax.*callbacks\[1\]"):
        evaluate(CALLING, [X])
    with pytest.raises(UnimplementedError, match=r"use replica\.jax.*callbacks\[1\]"):
        LoadedProgram(compile_program(CALLING)).call(X)
