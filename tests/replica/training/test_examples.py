import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import replica
from replica.data import digits

ROOT = Path(__file__).parents[3]


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(3) as client:
        yield client


def test_the_convolutional_network_learns(capsys):
    example("convolutional_network").main()
    assert float(re.search(r"test accuracy (\S+)", capsys.readouterr().out)[1]) >= 0.96


def test_the_stencil_matches_one_undivided_plate(client):
    heat = example("heat_stencil")
    plate, steps = heat.settle(client)
    want, changes = heat.initial_plate().astype(np.float64), []
    for _ in range(steps):
        u = np.pad(want, 1)
        change = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * want)
        want += change
        changes.append(np.abs(change).max())
    np.testing.assert_allclose(plate, want, atol=1e-5)
    assert changes[-1] == pytest.approx(heat.TOLERANCE, rel=2e-3)


def test_conjugate_gradients_solve_the_undivided_problem(client, capsys):
    poisson = example("poisson_solver")
    source = poisson.charges()
    potential, trips = poisson.solve(client, source)
    u = np.pad(potential, 1)
    laplacian = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * potential
    np.testing.assert_allclose(-laplacian, source, atol=1e-8)
    assert capsys.readouterr().out.count("replica 0: trip") == trips // 100 > 0


def test_the_chains_differ_and_find_the_exact_posterior(client):
    mcmc = example("mcmc_chains")
    draws = mcmc.sample(client)
    design = np.stack([mcmc.x, np.ones_like(mcmc.x)], axis=1)
    spread = mcmc.NOISE * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    np.testing.assert_allclose(draws.mean((0, 1)), np.linalg.lstsq(design, mcmc.y)[0], atol=3e-3)
    np.testing.assert_allclose(draws.std((0, 1)), spread, rtol=0.05)
    assert abs(np.corrcoef(draws[:, 0, 0], draws[:, 1, 0])[0, 1]) < 0.05
    assert (mcmc.r_hat(draws) < 1.01).all()


def test_batch_inference_answers_in_file_order(client, tmp_path):
    images, labels = digits()
    np.save(tmp_path / "images.npy", images[200:])
    known = images[:200], labels[:200]
    answers = example("batch_inference").label_file(client, known, tmp_path / "images.npy")
    distances = np.linalg.norm(images[200:, np.newaxis] - images[:200], axis=2)
    np.testing.assert_array_equal(answers["label"], labels[distances.argmin(axis=1)])
    np.testing.assert_allclose(answers["distance"], distances.min(axis=1), rtol=1e-5)


def test_training_on_parquet_shards_learns_and_scores_each_row(client, tmp_path):
    shards = example("parquet_shards")
    shards.write_shards(tmp_path)
    scores = shards.train_and_score(client, tmp_path).to_pydict()
    assert scores["id"] == list(range(0, 1797, 5))
    assert np.mean(scores["guess"] == digits()[1][::5]) == np.mean(scores["is_right"]) > 0.93


def test_the_manuals_examples_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("data.md", "checkpoints.md"))
    names = {}
    try:
        for block in re.findall(r"```python\n(.*?)```", pages, re.DOTALL):
            exec(block, names)
    finally:
        names["client"].close()
    assert names["losses"][-1, 0] < names["losses"][0, 0] / 5
    assert names["predictions"].shape == names["y"].shape
    assert (tmp_path / "run1" / "a" / "manifest.json").exists()
