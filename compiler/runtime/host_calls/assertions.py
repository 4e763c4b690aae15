"""Raises the error of an assertion that has failed."""

from compiler.hlo.types import Array
from compiler.numpy_errors import error_named


def fail(predicate: Array, *values: Array, error: str, message: str) -> None:
    """Each `{}` in the message stands for the next of the values."""
    for value in values:
        message = message.replace("{}", str(value), 1)
    raise error_named(error)(message)
