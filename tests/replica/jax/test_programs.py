import jax
import numpy as np
import pytest
from compiled import run
from jax_programs import PROGRAMS
from jaxlib import xla_client

from compiler.hlo.values import flatten
from replica import parse_hlo
from replica.jax import jit

pytestmark = pytest.mark.slow

TOLERANCE_BY_BITS = {16: 2e-2, 32: 1e-4, 64: 1e-9}
ALSO_OPTIMISED = {"mobile_block", "spectral_derivative", "gaussian_process", "integer_statistics"}


def assert_agree(got, expected):
    for a, b in zip(got, expected, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        is_exact = b.dtype.kind in "biu"
        tolerance = 0 if is_exact else TOLERANCE_BY_BITS[jax.numpy.finfo(b.dtype).bits]
        a, b = a.astype(complex), b.astype(complex)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(), 1))


@pytest.mark.parametrize("name", PROGRAMS)
def test_everyday_programs_agree_with_xla(name):
    function, arguments, x64 = PROGRAMS[name]
    with jax.enable_x64(x64):
        arguments = jax.device_put(arguments)
        compiled = jax.jit(function).lower(*arguments).compile()
        expected = jax.tree.leaves(compiled(*arguments))
        assert_agree(jax.tree.leaves(jit(function)(*arguments)), expected)
    if name in ALSO_OPTIMISED:
        options = xla_client.hlo.HloPrintOptions()
        options.print_large_constants = True
        text = compiled.runtime_executable().hlo_modules()[0].to_string(options)
        assert_agree(flatten(run(parse_hlo(text), *map(np.asarray, arguments))), expected)
