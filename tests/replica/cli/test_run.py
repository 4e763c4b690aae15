from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from replica.cli import main

DUMPS = Path(__file__).parents[2] / "compiler" / "text" / "dumps"
DOUBLE = "HloModule m\nENTRY e {\n x = bf16[3] parameter(0)\n ROOT y = bf16[3] add(x, x)\n}"
NUMBERED = "e { x = u32[] parameter(0)\n i = u32[] replica-id()\n ROOT y = u32[] add(x, i) }"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *options, **arrays):
        Path("f.hlo").write_bytes(text if isinstance(text, bytes) else text.encode())
        if arrays:
            np.savez("in.npz", **arrays)
            options = (*options, "--args", "in.npz")
        status = main(["run", "f.hlo", "--out", "out", *options])
        results = dict(np.load("out")) if status == 0 else None
        return results, capsys.readouterr()

    return run


def test_bfloat16_travels_as_two_opaque_bytes_and_other_keys_are_ignored(run):
    x = np.array([1, 2.5, -3], ml_dtypes.bfloat16)
    notes = np.array([{}], object)
    results, output = run(DOUBLE.encode("utf-16"), arg0=x.view("V2"), notes=notes)
    assert results["out0"].dtype == "V2"
    assert results["out0"].view(x.dtype).tolist() == [2, 5, -6]
    assert output.out.startswith("out0: bf16[3] [2 5 -6]")


def test_without_args_it_says_so_and_the_seed_decides(run):
    (first, output), (again, _), (other, _) = (run(DOUBLE, "--seed", s) for s in "112")
    assert "no --args" in output.err
    assert first["out0"].tobytes() == again["out0"].tobytes() != other["out0"].tobytes()


def test_results_keep_a_replica_axis_only_when_replicas_can_differ(run):
    x = np.ones(3, ml_dtypes.bfloat16)
    assert run(DOUBLE, "--replicas", "2", arg0=x)[0]["out0"].shape == (3,)
    assert run(DOUBLE, "--replicas", "2", arg0=np.stack([x, x]))[0]["out0"].shape == (2, 3)
    assert run(NUMBERED, "--replicas", "2", arg0=np.uint32(5))[0]["out0"].tolist() == [5, 6]


@pytest.mark.parametrize("stage", ["", "-after_optimizations"])
def test_a_pmap_dump_is_split_and_joined(run, stage):
    rows = np.random.default_rng(0).uniform(size=(2, 256, 128)).astype(np.float32)
    text = (DUMPS / f"power_iteration-pmap{stage}.hlo").read_text()
    results, _ = run(text, arg0=rows, arg1=np.ones((2, 128), np.float32))
    largest = np.linalg.norm(rows.reshape(512, 128), 2) ** 2
    assert (results["out0"].shape, results["out1"].shape) == ((2, 128), (2, 100))
    np.testing.assert_allclose(results["out1"][:, -1], largest, rtol=1e-4)


def test_join_overrides_the_guess(run):
    text = (DUMPS / "power_iteration-pmap-after_optimizations.hlo").read_text()
    results, _ = run(text, "--join", "none,1")
    assert (results["out0"].shape, results["out1"].shape) == ((1, 128), (1, 200))


def test_a_debug_print_shows_its_operands(run):
    call = 'custom-call(x), custom_call_target="xla_ffi_python_cpu_callback"'
    text = (
        f"e {{ ROOT x = s32[] parameter(0)\n p = () {call}, backend_config={{index = 0 : ui64}} }}"
    )
    assert run(text, arg0=np.int32(7))[1].out.startswith("p: 7\n")
    assert "result of a Python function" in run(text.replace("p = ()", "p = s32[]"))[1].err


@pytest.mark.parametrize(
    ("text", "options", "arrays", "message"),
    [
        (DOUBLE.replace("add", "abs"), [], {}, "f.hlo: line 4, column 19, in y: abs"),
        (DOUBLE, [], {"x": np.ones(3)}, "in.npz lacks arg0"),
        (DOUBLE, [], {"arg0": np.ones(3)}, "arg0, for x, must be bf16[3]; got f64[3]"),
        (DOUBLE, [], {"arg0": np.array(["a"])}, "in.npz is not an .npz or .npy file of numeric"),
        (DOUBLE, ["--args", "f.hlo"], {}, "f.hlo is not an .npz"),
        (DOUBLE, ["--args", "absent.npz"], {}, "absent.npz"),
        (DOUBLE, ["--out", "absent/out.npz"], {}, "a folder that exists"),
        (DOUBLE, ["--join", "1"], {}, "out0 is bf16[3], with no axis 1"),
        ("e { x = f32[99999,99999,999] parameter(0) }", [], {}, "memory"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mistakes_get_one_clear_line(run, text, options, arrays, message):
    results, output = run(text, *options, **arrays)
    assert results is None and message in output.err.splitlines()[-1]
