"""Every method of the 2018 builder, compiled and run, against NumPy."""

import math

import numpy as np
import pytest

from replica import xla_client
from replica.xla_client import ComputationBuilder, PaddingType, Shape, xla_data_pb2
from replica.xla_client.computation import SERVICE

X = np.float32([[0.5, 2.5, -1.5], [4, -0.25, 3]])
Y = np.float32([[0.5, 2, 4], [-3, 1, 3]])
BITS, OTHER_BITS = np.array([True, False, True]), np.array([True, True, False])
CUBE = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
LINE, KERNEL = np.float32([[[1, 2, 3, 4]]]), np.float32([[[10, 1]]])


@pytest.fixture(scope="module", autouse=True)
def service():
    yield
    SERVICE.close()


def function(method, count=2, dtype=np.float32, constant=None):
    c = ComputationBuilder(method)
    operands = [c.ParameterFromNumpy(dtype(0)) for _ in range(count)]
    getattr(c, method)(*operands, *([] if constant is None else [c.Constant(dtype(constant))]))
    return c.Build()


def padding_message():
    config = xla_data_pb2.PaddingConfig()
    entry = config.dimensions.add()
    entry.edge_padding_low, entry.edge_padding_high, entry.interior_padding = 1, -1, 1
    return config


def dot_message():
    numbers = xla_data_pb2.DotDimensionNumbers()
    numbers.lhs_contracting_dimensions.append(1)
    numbers.rhs_contracting_dimensions.append(1)
    numbers.lhs_batch_dimensions.append(0)
    numbers.rhs_batch_dimensions.append(0)
    return numbers


UNARY = {
    "Abs": np.abs,
    "Exp": np.exp,
    "Floor": np.floor,
    "Round": lambda x: np.trunc(x + np.sign(x) / 2),
    "Ceil": np.ceil,
    "Log": np.log,
    "Sign": np.sign,
    "Cos": np.cos,
    "Sin": np.sin,
    "Tanh": np.tanh,
    "IsFinite": np.isfinite,
    "Neg": np.negative,
    "SqrtF32": np.sqrt,
    "SquareF32": np.square,
    "ReciprocalF32": np.reciprocal,
    "Sort": np.sort,
    "Trans": np.transpose,
    "CrossReplicaSum": np.copy,
}
BINARY = {
    "Eq": np.equal,
    "Ne": np.not_equal,
    "Ge": np.greater_equal,
    "Gt": np.greater,
    "Lt": np.less,
    "Le": np.less_equal,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Rem": np.fmod,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow": np.power,
}
ZERO, ONE = np.float32(0), np.float32(1)


def case(method, expected, **keywords):
    """Among the keywords, NumPy values become parameters and functions are called."""
    return method, keywords, expected


with np.errstate(invalid="ignore"):
    CASES = [
        *(case(name, reference(X), operand=X) for name, reference in UNARY.items()),
        *(case(name, reference(X, Y), lhs=X, rhs=Y) for name, reference in BINARY.items()),
    ]
CASES += [
    case("ConstantF32Scalar", np.float32(0.1), value=0.1),
    case("ConstantF64Scalar", np.float64(0.1), value=0.1),
    case("ConstantS32Scalar", np.int32(-7), value=-7),
    case("ConstantS64Scalar", np.int64(2**40), value=2**40),
    case("ConstantPredScalar", np.True_, value=True),
    case("Constant", CUBE, value=lambda: np.asfortranarray(CUBE)),
    case("Not", ~BITS, operand=BITS),
    case("And", BITS & OTHER_BITS, lhs=BITS, rhs=OTHER_BITS),
    case("Or", BITS | OTHER_BITS, lhs=BITS, rhs=OTHER_BITS),
    case("Sub", 1 - X, lhs=ONE, rhs=X),
    case("Sub", X - Y[:, :1], lhs=X, rhs=Y[:, 0], broadcast_dimensions=(0,)),
    case("Mul", X[:1] * Y[:, :1], lhs=X[:1], rhs=Y[:, :1]),
    case("Add", X + np.float64(0.1), lhs=X, rhs=np.float64(0.1)),
    case("Broadcast", np.stack([X, X]), operand=X, sizes=(2,)),
    case("Concatenate", np.hstack([X, Y]), operands=[X, Y], dimension=1),
    case("ConvertElementType", np.int64(X), operand=X, new_element_type=xla_data_pb2.S64),
    case(
        "Pad",
        np.float32([0.5, 2, 4, 1]),
        operand=Y[0],
        padding_value=ONE,
        padding_config=[(0, 1, 0)],
    ),
    case(
        "Pad",
        np.float32([1, 0.5, 1, 2, 1]),
        operand=Y[0],
        padding_value=ONE,
        padding_config=padding_message,
    ),
    case("Reshape", X.reshape(3, 2), operand=X, dimensions=None, new_sizes=[3, 2]),
    case("Reshape", X.T.ravel(), operand=X, dimensions=[1, 0], new_sizes=[6]),
    case("Collapse", CUBE.reshape(2, 12), operand=CUBE, dimensions=[1, 2]),
    case("Collapse", CUBE, operand=CUBE, dimensions=[1]),
    case("Transpose", CUBE.transpose(2, 0, 1), operand=CUBE, permutation=(2, 0, 1)),
    case("Rev", CUBE[::-1, :, ::-1], operand=CUBE, dimensions=[0, 2]),
    case("Clamp", X.clip(0, 1), min=ZERO, operand=X, max=ONE),
    case("Select", np.maximum(X, Y), pred=X > Y, on_true=X, on_false=Y),
    case("Slice", X[1:, :2], operand=X, start_indices=[1, 0], limit_indices=[2, 2]),
    case("SliceInDim", X[:, ::2], operand=X, start_index=0, limit_index=3, stride=2, dimno=1),
    case("DynamicSlice", X[1:, 1:], operand=X, start_indices=np.int32([1, 9]), slice_sizes=[1, 2]),
    case(
        "DynamicUpdateSlice",
        np.stack([X[0], Y[0]]),
        operand=X,
        update=Y[:1],
        start_indices=np.int32([1, 0]),
    ),
    case("GetTupleElement", CUBE, tup=(X, CUBE), index=1),
    case("Call", -ONE, computation_to_apply=lambda: function("Sub"), operands=[ZERO, ONE]),
    case(
        "Map",
        X < Y,
        operands=[X, Y],
        computation_to_apply=lambda: function("Lt"),
        dimensions=[0, 1],
    ),
    case(
        "Map",
        X - 1,
        operands=[X],
        computation_to_apply=lambda: function("Sub"),
        dimensions=[0, 1],
        static_operands=[ONE],
    ),
    case(
        "Reduce",
        X.sum(0),
        operand=X,
        init_value=ZERO,
        computation_to_apply=lambda: function("Add"),
        dimensions=[0],
    ),
    case(
        "ReduceWindow",
        np.float32([[4.5, 1.5], [4, 3]]),
        operand=X,
        init_value=ZERO,
        computation_to_apply=lambda: function("Add"),
        window_dimensions=(2, 1),
        window_strides=(1, 2),
        padding=PaddingType.SAME,
    ),
    case(
        "SelectAndScatter",
        np.float32([[1, 1, 1], [1.5, 1, 3]]),
        operand=X,
        select=lambda: function("Ge"),
        window_dimensions=(2, 1),
        window_strides=(1, 2),
        padding=PaddingType.VALID,
        source=Y[:1, :2],
        init_value=ONE,
        scatter=lambda: function("Add"),
    ),
    case(
        "While",
        np.float32(16),
        cond=lambda: function("Lt", 1, constant=10),
        body=lambda: function("Mul", 1, constant=2),
        init=ONE,
    ),
    case(
        "Conditional",
        -ONE,
        pred=np.False_,
        true_operand=ZERO,
        true_computation=lambda: function("Exp", 1),
        false_operand=ONE,
        false_computation=lambda: function("Neg", 1),
    ),
    case("Dot", X @ Y.T, lhs=X, rhs=Y.T),
    case("Dot", X[0] @ Y[0], lhs=X[0], rhs=Y[0]),
    case("DotGeneral", X.T @ Y, lhs=X, rhs=Y, dimension_numbers=[[[0], [0]], [[], []]]),
    case("DotGeneral", (X * Y).sum(1), lhs=X, rhs=Y, dimension_numbers=dot_message),
    case(
        "Conv",
        np.float32([[[12, 23, 34, 40]]]),
        lhs=LINE,
        rhs=KERNEL,
        window_strides=[1],
        padding=PaddingType.SAME,
    ),
    case(
        "Conv",
        np.float32([[[12, 34]]]),
        lhs=LINE,
        rhs=KERNEL,
        window_strides=[2],
        padding=PaddingType.VALID,
    ),
    case(
        "ConvWithGeneralPadding",
        np.float32([[[2, 3, 4]]]),
        lhs=LINE,
        rhs=KERNEL,
        window_strides=[2],
        padding=[(1, 0)],
        lhs_dilation=(2,),
        rhs_dilation=(3,),
    ),
]


@pytest.mark.parametrize(("method", "keywords", "expected"), CASES, ids=[c[0] for c in CASES])
def test_operation(method, keywords, expected):
    c, arguments = ComputationBuilder(method), []

    def prepared(value):
        if isinstance(value, list):
            return list(map(prepared, value))
        if isinstance(value[0] if isinstance(value, tuple) else value, np.ndarray | np.generic):
            arguments.append(value)
            return c.ParameterFromNumpy(value)
        return value() if callable(value) else value

    getattr(c, method)(**{name: prepared(value) for name, value in keywords.items()})
    result = c.Build().CompileWithExampleArguments(arguments).Execute(arguments)
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, np.asarray(expected), rtol=1e-6, strict=True)


def test_tuples_nest_and_come_back_as_tuples():
    c = ComputationBuilder("tuples")
    c.Tuple(c.ConstantS32Scalar(42), c.Tuple(c.ParameterWithShape(Shape.from_numpy(X)), c.Tuple()))
    number, (matrix, nothing) = c.Build().Compile([Shape.from_numpy(X)]).Execute([X])
    assert (number, matrix.tolist(), nothing) == (42, X.tolist(), ())


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_uniform_numbers_fill_their_range_and_are_fresh(dtype):
    c = ComputationBuilder("uniform")
    c.RngUniform(c.Constant(dtype(2)), c.Constant(dtype(6)), dims=(20, 30))
    compiled = c.Build().Compile()
    first, second = compiled.Execute(), compiled.Execute()
    assert (first.dtype, first.shape) == (dtype, (20, 30))
    assert set(np.floor(first).ravel()) == {2, 3, 4, 5}
    assert (first != second).any()


def test_normal_numbers_have_their_mean_and_deviation():
    c = ComputationBuilder("normal")
    c.RngNormal(c.ConstantF32Scalar(5), c.ConstantF32Scalar(2), dims=(40_000,))
    drawn = c.Build().Compile().Execute()
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [5, 2], atol=0.1)


def test_the_result_is_the_last_operation_that_is_no_outfeed():
    c = ComputationBuilder("feeds")
    fed = c.Infeed(Shape.from_numpy((X, ONE)))
    c.ConstantS32Scalar(7)
    assert c.Outfeed(fed) is None
    xla_client.transfer_to_infeed((X, ONE))
    assert c.Build().Compile().Execute() == 7
    matrix, number = xla_client.transfer_from_outfeed(Shape.from_numpy((X, ONE)))
    assert (matrix.tolist(), number) == (X.tolist(), 1)


def test_every_operation_is_tested():
    apart = {"Tuple", "RngUniform", "RngNormal", "Infeed", "Outfeed"}
    declared = {name for name in vars(ComputationBuilder) if name[0].isupper()}
    assert declared - {case[0] for case in CASES} == apart | {
        "ParameterWithShape",
        "ParameterFromNumpy",
    }


@pytest.mark.parametrize("dims", [(), (0, 2), (3, 3)])
def test_map_hands_static_operands_of_any_shape_over_whole(dims):
    table, indices = (
        np.float32([5, 7, 11]),
        (np.arange(math.prod(dims), dtype=np.int32) % 3).reshape(dims),
    )
    f = xla_client.ComputationBuilder("look_up")
    index, whole, pair = map(f.ParameterFromNumpy, (np.int32(0), table, (ONE, ONE)))
    found = f.DynamicSlice(whole, f.Reshape(index, None, [1]), [1])
    f.Add(f.Reshape(found, None, []), f.GetTupleElement(pair, 1))
    c = xla_client.ComputationBuilder("mapped")
    statics = c.Constant(table), c.Tuple(c.Constant(ZERO), c.Constant(ONE))
    c.Map([c.Constant(indices)], f.Build(), range(len(dims)), static_operands=statics)
    np.testing.assert_array_equal(c.Build().Compile().Execute(), table[indices] + ONE, strict=True)
