"""The errors that users see, named after XLA's status codes."""


class ReplicaError(RuntimeError):
    """The base of every error that replica raises on purpose."""

    __module__ = "replica"  # the name under which tracebacks show it, and users import it

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("compiler."):
            cls.__module__ = "replica"


class InvalidArgumentError(ReplicaError):
    """A program, value or option is wrong whatever the state of the cluster."""


class NotFoundError(ReplicaError):
    """A handle or file does not exist, or no longer does."""


class FailedPreconditionError(ReplicaError):
    """The call is well formed, but not in the present state."""


class ResourceExhaustedError(ReplicaError):
    """There are not enough devices or memory, or a stated limit is passed."""


class UnimplementedError(ReplicaError):
    """The program is valid, but uses something that replica does not offer."""


class DeadlineExceededError(ReplicaError):
    """A timeout ran out."""


class ReplicaLostError(ReplicaError):
    """A worker died or cannot be reached."""


class DeadlockError(ReplicaError):
    """The replicas wait for each other and none can ever go on."""
