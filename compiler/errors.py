"""The errors that users see, named after XLA's status codes."""


class ReplicaError(RuntimeError):
    """The base class of every error that replica raises on purpose."""

    __module__ = "replica"  # the name under which tracebacks show it, and users import it

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("compiler."):
            cls.__module__ = "replica"


class InvalidArgumentError(ReplicaError):
    """A program, value or option is invalid, whatever the state of the cluster."""


class NotFoundError(ReplicaError):
    """A handle or file does not exist, or no longer does."""


class FailedPreconditionError(ReplicaError):
    """The call is valid in itself, but not in the current state of the object or cluster."""


class ResourceExhaustedError(ReplicaError):
    """There are too few devices or too little memory, or a documented limit is exceeded."""


class UnimplementedError(ReplicaError):
    """The program is valid, but uses a feature that replica does not support."""


class DeadlineExceededError(ReplicaError):
    """A call did not finish within its timeout."""


class ReplicaLostError(ReplicaError):
    """A worker died or cannot be reached."""


class DeadlockError(ReplicaError):
    """The replicas wait for each other and none can ever go on."""
