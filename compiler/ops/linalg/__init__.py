"""Dense linear algebra: factorisations, triangular solves and LAPACK's decompositions."""

from compiler.ops.linalg.lapack_call import lapack
from compiler.ops.linalg.triangular import cholesky, triangular_solve

__all__ = ["cholesky", "lapack", "triangular_solve"]
