import numpy as np
import pytest
from compiled import matrix_product, traced, whole_numbers

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.ops.elementwise import tanh
from compiler.options import CompileOptions
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Program

X = whole_numbers(2, 3, 5)
DOUBLE = traced(lambda x: x + x, X)


def test_layouts_of_arguments_and_results_are_honoured():
    options = CompileOptions(result_layout=Shape(np.float32, X.shape, (0, 2, 1)))
    shapes = [Shape(np.float32, X.shape, (1, 0, 2))]
    [result] = LoadedProgram(compile_program(DOUBLE, argument_shapes=shapes, options=options)).call(
        X
    )
    np.testing.assert_array_equal(result, 2 * X)
    assert result.strides == (4, 40, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"argument_shapes": []}, r"takes 1 argument\(s\), got 0"),
        ({"argument_shapes": [Shape(np.int32)]}, r"argument 0, expected f32\[2,3,5\], got s32\[\]"),
        (
            {"options": CompileOptions(result_layout=Shape(np.float32))},
            r"must be the shape f32\[2,3",
        ),
    ],
)
def test_shapes_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        compile_program(DOUBLE, **settings)


def test_subnormals_are_flushed_only_on_request_and_only_during_the_run():
    tiny = np.full(9, 1e-40, np.float32)
    computation = traced(lambda x: x + x, tiny)
    flushing = compile_program(computation, options=CompileOptions(flush_subnormals=True))
    assert not LoadedProgram(flushing).call(tiny)[0].any()
    kept = LoadedProgram(compile_program(computation)).call(tiny)[0]
    assert kept.view(np.int32).tolist() == (2 * tiny.view(np.int32)).tolist()


def test_dumps_show_every_stage(tmp_path):
    folders = dict.fromkeys(["dump_graph_to", "dump_optimized_to", "dump_passes_to"], tmp_path)
    x = whole_numbers(32, 32)
    computation = traced(lambda x: tanh(matrix_product(x, x)), x)
    compile_program(computation, options=CompileOptions(**folders))
    assert " dot(" in (tmp_path / "test.0.given.hlo").read_text()
    assert " matmul(" in (tmp_path / "test.optimized.hlo").read_text()
    assert (tmp_path / "test.dot").read_text().startswith("digraph")
    assert "@replica_run" in (tmp_path / "test.ll").read_text()


def test_a_program_survives_the_wire():
    program = compile_program(DOUBLE, options=CompileOptions(profile=True))
    assert Program.from_bytes(program.to_bytes()) == program
    assert [step.name for step in program.steps] == ["add"]
