"""Values that NumPy refuses in reductions, statistics, linear algebra, layers and random draws."""

import numpy as np
import pytest
from traced_cases import agrees_with_numpy, evaluate, lines

import replica
from replica import nn, random

NAN = np.nan
ARRAYS = {
    "x": np.array([3.0, 1, 2]),
    "i": np.array([0, 3, -1]),
    "holes": np.array([[1, NAN], [NAN, NAN]]),
    "singular": np.array([[1.0, 2], [2, 4]]),
}

AS_IN_NUMPY = """
    np.linalg.inv(singular)
    np.linalg.solve(np.stack([np.eye(2), singular]), x[:2])
    np.linalg.matrix_power(singular, -2)
    np.linalg.cholesky(-singular)
    np.linalg.svd(holes)
    np.linalg.pinv(holes)
    np.linalg.matrix_rank(holes)
    np.linalg.lstsq(holes, x[:2])
    np.linalg.eigvals(holes)
    np.nanargmax(holes, 1)
    np.nanargmin(holes[1])
    np.bincount(i, minlength=4)
    np.histogram(holes)
    np.histogram(x, x)
    np.histogram(x, 2, (x[0], x[1]))
    np.histogram2d(x, x, [x, x])
    np.digitize(i, x)
    np.quantile(x, x[0])
    np.partition(x, i[1])
    np.cov(x, aweights=i)
    np.interp(x, x[1:], x[1:], period=i[0])
"""
WHILE_TRACING = """
    np.add.reduceat(x, [0, 3])
    np.cumulative_sum(holes)
    np.subtract.reduce(holes, (0, 1))
    np.bincount(abs(i), x[:1], 4)
    np.bincount(abs(i), x * 1j, 4)
    np.histogram(x, weights=x[:1])
    np.histogram(x, 0)
    np.cov(x, fweights=[1])
    np.cov(x, fweights=x / 2)
    np.nanmean(x, dtype=int)
    np.searchsorted(x, x, sorter=[0])
    np.sort(x, kind="fast")
    np.argpartition(x, -4)
    np.einsum("i,i", x, x, dtype=int)
    np.matmul(x, x, dtype=int)
    np.ediff1d(i, to_begin=0.5)
    np.unwrap(i.astype("u1"), period=5)
    np.interp(x * 1j, x, x)
    np.polyfit(x, x, -1)
    np.quantile(x[:0], 0.5)
    np.fft.fft(x, -1)
    np.linalg.matrix_rank(singular, 1, rtol=1)
"""


@pytest.mark.parametrize("case", lines(AS_IN_NUMPY))
def test_a_run_ends_with_numpys_own_error_at_the_users_line(case):
    with pytest.raises(ValueError) as theirs:
        evaluate(case, ARRAYS)
    with pytest.raises(theirs.type, match="<string>:1") as ours:
        replica.jit(lambda arrays: evaluate(case, arrays))(ARRAYS)
    assert isinstance(ours.value, replica.ReplicaError)


@pytest.mark.parametrize("case", lines(WHILE_TRACING))
def test_arguments_that_numpy_refuses_are_refused(case):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError, OverflowError)):
        evaluate(case, ARRAYS)
    with pytest.raises(replica.ReplicaError, match="<string>:1"):
        replica.jit(lambda arrays: evaluate(case, arrays))(ARRAYS)


def test_bincount_leaves_no_value_out():
    with pytest.raises(replica.ReplicaError, match=r"value 3 has no bin.*raise minlength"):
        replica.jit(lambda i: np.bincount(i, minlength=3))(np.uint8([0, 3]))


KEY, LOGITS = random.key(0), np.zeros((2, 3), np.float32)


@pytest.mark.parametrize("wrap", [lambda f: f, replica.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("function", "value", "words"),
    [
        (lambda v: nn.cross_entropy(LOGITS, v), np.array([1, 3]), "label 3 is not one of 3"),
        (lambda v: nn.cross_entropy(LOGITS, v), np.int8([-1, 0]), "label -1"),
        (lambda v: nn.one_hot(v, 3), np.array([0.5, 1]), "label 0.5"),
        (lambda v: nn.dropout(KEY, LOGITS, v), 1.0, "rate must be"),
        (lambda v: random.bernoulli(KEY, v), np.array([0.5, 50]), "p must be in.*50"),
        (lambda v: random.bernoulli(KEY, v), NAN, "p must be in.*nan"),
        (lambda v: random.bernoulli(KEY, v, ()), np.ones(3) / 2, "does not fit a draw"),
        (lambda v: random.uniform(KEY, (), "f4", v, 0), 1.0, "not negative"),
        (lambda v: random.uniform(KEY, (), "f2", -v, v), 6e4, "finite in float16"),
        (lambda v: random.uniform(KEY, high=v), np.ones(3), "does not fit a draw"),
        (lambda v: random.randint(KEY, 2, 3, v), 3, "below high"),
        (lambda v: random.randint(KEY, 2, 0, v, np.uint8), 257, "cannot hold 256"),
        (lambda v: random.randint(KEY, 2, v, 3, np.uint8), -1, "cannot hold -1"),
        (lambda v: random.randint(KEY, 2, 0, v), 2.5, "must be integers"),
        (lambda v: random.categorical(KEY, v), np.array([0, NAN]), "no NaN"),
        (lambda v: random.categorical(KEY, v), np.full(2, -np.inf), "above -inf"),
        (lambda v: random.choice(KEY, 2, p=v), np.array([1.5, -0.5]), "got -0.5"),
        (lambda v: random.choice(KEY, 2, p=v), np.zeros(2), "at least 1"),
        (lambda v: random.choice(KEY, 2, 2, False, v), np.array([1.0, 0]), "at least 2"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_labels_and_parameters_of_draws(wrap, function, value, words):
    with pytest.raises(replica.ReplicaError, match=words) as caught:
        wrap(function)(value)
    assert "test_bad_values.py" in str(caught.value)


def test_choice_reaches_every_row_with_half_probabilities():
    drawn = random.choice(KEY, 5000, 1000, p=np.full(5000, 2e-4, np.float16))
    assert abs(drawn.mean() - 2500) < 200


test_awkward_types_and_values = agrees_with_numpy(
    """
    np.sort(z), np.argsort(z, stable=True), np.searchsorted(np.sort(z), z), np.partition(z, 2)[2]
    np.searchsorted(np.sort(np.tile(z, 5)), z, "right"), z.argmax(), z[1:].argmin()
    z[1:].max().imag, z[:2].min().real, np.maximum.accumulate(z).real
    np.maximum(z, 1.5).real, np.minimum(0.5, z).real, np.fmin(z, 1.5), z < 1.5, z >= 0.5
    np.isin(big, np.uint64([2**63 + 1, 2**53])), np.isin(big.astype("u8"), big - 1, invert=True)
    np.histogram(big, np.sort(big)), np.digitize(big, np.array([0, 2, np.inf]))
    np.unwrap(steps, period=4), np.unwrap(steps, period=5), np.unwrap(steps, 4)
    np.gradient(single[0], times), np.gradient(holes, np.arange(5))
    np.hypot.reduce(steps[1:2] * 1.0), np.nanvar(holes, ddof=4), np.var(z[3:5], dtype=float)
    np.linalg.pinv(single * 0 + 1), np.linalg.lstsq(single.T * 0 + 1, single[0])[::2]
    np.linalg.pinv(single, hermitian=True), np.linalg.svd(single, hermitian=True).S
    np.linalg.matrix_rank(holes), np.linalg.matrix_rank(steps, tol=99)
    np.floor(np.log10(tens)), np.ceil(np.log10(1 / tens[:16]))
    """,
    z=np.array([complex(1, NAN), 2, complex(NAN, 1), 3j, 1, complex(0, NAN), complex(NAN, NAN)]),
    big=np.array([2**63 - 1, -(2**63), 2**53 + 1, 2**53, -1]),
    steps=np.int32([3, -2, 0, 7, 9, 1]),
    single=np.float32([[2, 9, 9], [1, 3, 9], [0, 1, -5]]),
    times=1.7e9 + np.array([0, 1, 3]),
    holes=np.array([1, NAN, 2, 4, 9]),
    tens=10.0 ** np.arange(23),
)


test_awkward_elementwise_values = agrees_with_numpy(
    """
    np.round(z, 1).imag, np.log2(z[:1] * 0).imag, np.log2(2.0 ** k), np.exp2(k)
    np.pad(k > 0, 2, "reflect", reflect_type="odd")
    y = k.astype("i1"); np.maximum.at(y, [0], k[2] * 3); y
    """,
    z=np.array([1.26 + 2.51j, complex(np.inf, 1)]),
    k=np.array([-3, 0, 30]),
)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda k: np.average(k, weights=k), "weights sum to zero"),
        (lambda k: np.maximum.at(k.astype("u1"), [0], k[0]), "-1 does not fit uint8"),
        (lambda k: np.concatenate([k / 2], dtype=int), "cannot cast float64"),
        (lambda k: np.clip(k, 0, 1, min=1), "give the bounds"),
        (lambda k: np.rot90(k[None], 1, (0, 0)), "repeated axis"),
        (lambda k: setattr(k, "shape", (3, 1)), r"x\.reshape\(\(3, 1\)\)"),
    ],
)
def test_a_call_that_has_no_right_answer_is_refused(function, words):
    with pytest.raises(replica.InvalidArgumentError, match=words):
        replica.jit(function)(np.array([-1, 0, 1]))
