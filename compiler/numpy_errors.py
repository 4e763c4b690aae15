"""Errors about a program's values. Each is also the exception that NumPy raises for them."""

import numpy as np

from compiler import errors
from compiler.errors import InvalidArgumentError, ReplicaError


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index, slice, label or count lies outside its range."""


class DomainError(InvalidArgumentError, ValueError):
    """A function has no result for these values, as for the maximum of no elements."""


class IntegerOverflowError(InvalidArgumentError, OverflowError):
    """A Python integer does not fit the type that has to hold it."""


class LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or a decomposition did not converge."""


def error_named(name: str) -> type[ReplicaError]:
    """Looks up an error class here or in `compiler.errors`. Unknown names give `ReplicaError`."""
    kind = globals().get(name) or getattr(errors, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, ReplicaError) else ReplicaError
