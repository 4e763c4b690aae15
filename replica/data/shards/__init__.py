"""Datasets of many files, from which each worker decodes its own rows. It needs the `data` extra.

The client lists the files and surveys them, which gives a `Description`. From that alone, a
`ShardReader` in any process gives one replica's rows of any step.
"""

from compiler.errors import FailedPreconditionError

try:
    import fsspec  # noqa: F401
    import pyarrow  # noqa: F401
except ImportError as error:
    raise FailedPreconditionError(
        f"reading shards needs {error.name}, on the client and on every worker: "
        "pip install 'replica-runtime[data]'"
    ) from None
