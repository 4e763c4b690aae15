"""What the builder adds to the records: broadcasting, sources, order and argument checks."""

import inspect

import numpy as np
import pytest
from evaluation import evaluate

from compiler.builder import Builder
from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from compiler.hlo.channel import ChannelHandle, ChannelKind
from compiler.hlo.shape import Shape

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def b():
    return Builder("test")


@pytest.mark.parametrize(
    ("x", "y", "along", "expected"),
    [
        (MATRIX, 2, (), MATRIX - 2),
        (2.5, MATRIX, (), 2.5 - MATRIX),
        (MATRIX, MATRIX[0], (1,), MATRIX - MATRIX[0]),
        (MATRIX[:, 0], MATRIX, (0,), MATRIX[:, :1] - MATRIX),
        (MATRIX[:1], MATRIX[:, :1], (), MATRIX[:1] - MATRIX[:, :1]),
        (MATRIX[:, :1], MATRIX[0], (1,), MATRIX[:, :1] - MATRIX[0]),
        (MATRIX[:1], MATRIX[:0], (), MATRIX[:0]),
    ],
)
def test_binary_operations_broadcast_as_xla_does(b, x, y, along, expected):
    np.testing.assert_array_equal(evaluate(b.build(b.subtract(x, y, along))), expected, strict=True)


def test_a_scalar_chooses_between_tuples(b):
    b.select(np.False_, b.tuple(MATRIX, b.tuple(np.int8(1))), b.tuple(-MATRIX, b.tuple(np.int8(2))))
    matrix, (number,) = evaluate(b.build())
    np.testing.assert_array_equal(matrix, -MATRIX)
    assert number == 2


def test_every_instruction_remembers_the_callers_line(b):
    line = inspect.currentframe().f_lineno + 1
    b.dot(b.add(b.parameter(0, Shape("f32", (3,))) * 2, 1), MATRIX.T)
    assert {(i.source.file, i.source.line) for i in b.build().instructions} == {(__file__, line)}


def test_effects_run_in_the_order_added_though_the_result_ignores_them(b):
    first, second = (b.infeed(Shape("s32")) for _ in range(2))
    b.outfeed(second)
    b.outfeed(first)
    outfeed = []
    result = evaluate(b.build(b.constant(True)), infeed=np.int32([1, 2]), outfeed=outfeed)
    assert (result, outfeed) == (True, [2, 1])


def test_the_result_is_the_last_value_and_the_builder_stays_usable(b):
    b.outfeed(b.constant(7))
    earlier = b.build()
    b.constant(8)
    assert [evaluate(earlier), evaluate(b.build())] == [7, 8]


def test_parameters_come_in_any_order_but_without_gaps(b):
    y = b.parameter(1, Shape("s32"))
    with pytest.raises(FailedPreconditionError, match=r"parameters \[1\], but not 0"):
        b.build()
    b.subtract(b.parameter(0, Shape("s32")), y)
    assert evaluate(b.build(), np.int32([5, 3])) == 2


def test_an_empty_builder_cannot_build(b):
    with pytest.raises(FailedPreconditionError, match="test is empty"):
        b.build()


def test_a_refused_operation_leaves_nothing_behind(b):
    x = b.constant(MATRIX)
    with pytest.raises(InvalidArgumentError, match="was not made by the builder test"):
        b.add(x + 1, Builder("other").constant(MATRIX))
    assert b.build().instructions == (x,)


def test_indexing_an_instruction_names_the_method_to_use(b):
    x = b.constant(MATRIX)
    with pytest.raises(InvalidArgumentError, match=r"test_builder\.py.*get_tuple_element"):
        _values, _places = b.topk(x, 2)
    with pytest.raises(InvalidArgumentError, match="slice or gather"):
        x[:1]


def scalar_function(count, body, type="f32"):
    c = Builder("function")
    return c.build(body(c, *(c.parameter(n, Shape(type)) for n in range(count))))


SAME = scalar_function(1, lambda c, x: x)
POSITIVE = scalar_function(1, lambda c, x: c.compare(x, 0, "GT"))
INTEGER_SUM = scalar_function(2, Builder.add, "s32")
ONE, IMAGES = np.float32(1), np.zeros((2, 4, 5), np.float32)
TO_HOST = ChannelHandle(3, ChannelKind.DEVICE_TO_HOST)
FROM_HOST = ChannelHandle(4, ChannelKind.HOST_TO_DEVICE)

MISTAKES = {
    "`x` must be an instruction or a NumPy value, got 'x'": lambda b: b.negate("x"),
    "`dims` must be a list of integers, got [2.0, 3]": lambda b: b.reshape(MATRIX, [2.0, 3]),
    "`shape` must be a Shape, got (4,)": lambda b: b.infeed((4,)),
    "`computation` must be a built computation": lambda b: b.call(b),
    "the number 0.5 does not fit s32": lambda b: b.add(np.int32(1), 0.5),
    "the number 256 does not fit u8": lambda b: b.add(np.uint8(1), 256),
    "the numbers (1, 2) have no element type": lambda b: b.add(1, 2),
    "parameter 0 of test is already declared": lambda b: [
        b.parameter(0, Shape("u8")) for _ in "12"
    ],
    "one shape, got f32[] and f64[]": lambda b: b.add(ONE, np.float64(1)),
    "broadcast_dimensions must list 1 dimension(s)": lambda b: b.add(MATRIX, MATRIX[0]),
    "f32[2,3] and f32[3,2] are incompatible in dimension 0": lambda b: b.add(MATRIX, MATRIX.T),
    "operand 0 must be an array, got ()": lambda b: b.reverse(b.tuple(), []),
    "f32[2,3] has 6 elements, but f32[7] has 7": lambda b: b.reshape(MATRIX, [7]),
    "(0, 0) is not a permutation": lambda b: b.transpose(MATRIX, [0, 0]),
    "[1:4:1] does not fit dimension 1 of f32[2,3]": lambda b: b.slice(MATRIX, [0, 1], [2, 4]),
    "[0:2:0] does not fit dimension 0": lambda b: b.slice(MATRIX, [0, 0], [2, 3], [0, 1]),
    "distinct dimensions of f32[2,3], got (-1,)": lambda b: b.reverse(MATRIX, [-1]),
    "-2_-1_0 does not fit dimension 0": lambda b: b.pad(MATRIX, 0, [(-2, -1), (0, 0)]),
    "the padding value must be f32[], got f32[3]": lambda b: b.pad(MATRIX, MATRIX[0], []),
    "differ only in dimension 0, got f32[2,3], f32[3,2]": lambda b: b.concatenate(
        [MATRIX, MATRIX.T], 0
    ),
    "expected one dimension of s32[], got (0,)": lambda b: b.iota(Shape("s32")),
    "a box of (3, 1) does not fit in f32[2,3]": lambda b: b.dynamic_slice(MATRIX, [0, 0], [3, 1]),
    "2 integer scalar(s) as starts, got f32[], f32[]": lambda b: b.dynamic_slice(
        MATRIX, [ONE, ONE], [1, 1]
    ),
    "a box of (3, 2) does not fit": lambda b: b.dynamic_update_slice(MATRIX, MATRIX.T, [0, 0]),
    "f32[2,3] has 24 bytes, but s8[6] has 6": lambda b: b.bitcast(MATRIX, Shape("s8", (6,))),
    "must be (f32[], f32[]) -> f32[], got (s32[], s32[])": lambda b: b.reduce(
        MATRIX, 0, INTEGER_SUM, [0]
    ),
    'binary opcode such as "add" or "maximum", got \'max\'': lambda b: b.reduce(
        MATRIX, 0, "max", [0]
    ),
    "a window over (2, 3) needs 2 sizes": lambda b: b.reduce_window(MATRIX, 0, "add", [2]),
    "window dimension 1 must be positive": lambda b: b.reduce_window(
        MATRIX, 0, "add", [1, 1], [1, 0], "SAME"
    ),
    "contracting sizes must match, got (3,) of f32[2,3] and (2,)": lambda b: b.dot(MATRIX, MATRIX),
    "s32 cannot hold products of f32[2,3]": lambda b: b.dot(MATRIX, MATRIX.T, type="s32"),
    "takes 1 group(s) of 2 features, but the input f32[2,4,5] has 4": lambda b: b.convolution(
        IMAGES, IMAGES[:, :2]
    ),
    "a batch of 2 does not divide into 3 groups": lambda b: b.convolution(
        IMAGES, IMAGES, batch_group_count=3
    ),
    "the condition function must be (f32[]) -> pred[]": lambda b: b.while_(SAME, SAME, ONE),
    "the body function must be (f32[]) -> f32[]": lambda b: b.while_(POSITIVE, POSITIVE, ONE),
    "the selector must be s32[], or pred[]": lambda b: b.conditional(ONE, [SAME], [ONE]),
    "the branch function must be": lambda b: b.conditional(np.True_, [SAME, POSITIVE], [ONE, ONE]),
    "the shape f32[3,2]{0,1} does not fit the operand f32[2,3]": lambda b: b.outfeed(
        MATRIX, Shape("f32", (3, 2), (0, 1))
    ),
    "only arrays and tuples of them can be transferred": lambda b: b.infeed(Shape.token()),
    "device-to-host channel, got host-to-device channel 4": lambda b: b.send(ONE, FROM_HOST),
    "host-to-device channel, got device-to-host channel 3": lambda b: b.recv(Shape("f32"), TO_HOST),
    "distinct ids from 0 up, got {{0,1},{1}}": lambda b: b.all_reduce(ONE, "add", [[0, 1], [1]]),
    "equal size, got {{0,1},{2}}": lambda b: b.all_gather(MATRIX, replica_groups=[[0, 1], [2]]),
    "needs replica_groups, or a positive shard_count": lambda b: b.all_gather(MATRIX),
    "dimension 1 of f32[2,3] does not split in 2": lambda b: b.reduce_scatter(MATRIX, 1, 2),
    "no source and no target twice": lambda b: b.collective_permute(ONE, [[0, 1], [2, 1]]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained_and_located(b, message):
    with pytest.raises(InvalidArgumentError) as caught:
        MISTAKES[message](b)
    assert message in str(caught.value)
    assert str(caught.value).rpartition(" ")[2].startswith("(test_builder.py:")


def test_a_layer_can_pass_on_its_own_callers_line():
    b = Builder()
    with b.labelled("model.py", 7):
        inside = b.replica_id()
    assert inside.label.endswith("(model.py:7)") and "test_builder.py" in b.replica_id().label


@pytest.mark.parametrize("other", [1.5, 1j, 300, -1, None, "2", np.ones(2, np.uint8)], ids=repr)
def test_an_operator_refuses_what_the_type_cannot_hold(b, other):
    x = b.constant(np.ones(2, np.uint8))
    assert evaluate(b.build(x + 254 - np.uint8(5))).tolist() == [250, 250]
    with pytest.raises(InvalidArgumentError, match=r"does not fit u8|an instruction or a number"):
        x + other


def test_an_integer_beyond_every_float_is_refused(b):
    with pytest.raises(InvalidArgumentError, match="does not fit f32"):
        b.add(MATRIX, 10**400)


def test_numbers_among_starts_take_the_type_of_the_others_if_they_fit(b):
    box = b.dynamic_slice(MATRIX, [np.int8(1), 2], [1, 1])
    assert [start.shape for start in box.operands[1:]] == [Shape("s8")] * 2
    assert evaluate(b.build(b.dynamic_slice(MATRIX, [np.int8(1), 256], [1, 1]))) == 5


@pytest.mark.parametrize(("calls", "words"), [(1, "calls nest deeper"), (2, "calls are inlined")])
def test_runaway_calls_are_refused_as_in_text(calls, words):
    computation = SAME
    with pytest.raises(ResourceExhaustedError, match=words):
        for _ in range(1000):
            b = Builder()
            x = b.parameter(0, Shape("f32"))
            for _ in range(calls):
                x = b.call(computation, x)
            computation = b.build()


def test_tuples_nest_to_a_limit(b):
    x = b.constant(ONE)
    for _ in range(128):
        x = b.tuple(x)
    assert "(" * 128 in b.build().as_hlo_text()
    with pytest.raises(ResourceExhaustedError, match="tuples nest deeper"):
        b.tuple(x)


@pytest.mark.parametrize(
    ("value", "type"), [(300, "u8"), ([1, -1], "u32"), (float("nan"), "s32"), (1j, "f32")]
)
def test_a_python_number_that_a_constant_cannot_hold_is_refused(value, type):
    with pytest.raises(InvalidArgumentError, match=f"does not fit {type}"):
        Builder("b").constant(value, type)
