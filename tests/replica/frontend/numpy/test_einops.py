"""einops on traced arrays, against einops on NumPy's."""

import einops
import numpy as np
import pytest

import replica

X = np.random.default_rng(0).standard_normal((2, 6, 8, 3))
USES = {
    "rearrange": lambda x: einops.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=3, q=2),
    "stack": lambda x: einops.rearrange([x, -x], "n b ... c -> c (n b) ..."),
    "reduce": lambda x: [
        einops.reduce(x, "b (h 2) w c -> b h () c", how) for how in ("sum", "mean", "max", "prod")
    ],
    "repeat": lambda x: einops.repeat(x, "b h w c -> (b 2) h n w c", n=3),
    "einsum": lambda x: einops.einsum(x, x, "b i w c, b j w c -> b i j"),
    "pack": lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b * c"), "b * c"),
}


@pytest.mark.parametrize("use", USES)
def test_values_are_those_of_numpy(use):
    actual, expected = (replica.tree_leaves(f(X)) for f in (replica.jit(USES[use]), USES[use]))
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12, strict=True)
