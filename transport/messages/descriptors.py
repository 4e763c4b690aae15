"""The limit on a process's open files, which ZeroMQ reaches in silence.

A listener that is out of descriptors just stops accepting, so they are reserved beforehand.
"""

import resource

from compiler.errors import ResourceExhaustedError

_OWN_DESCRIPTORS = 40  # of any process, for its libraries and its own sockets


def raise_descriptor_limit() -> int:
    """Raises the soft limit as far as it may go, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def reserve_descriptors(count: int, users: str) -> None:
    """Lets this process open `count` files for `users`, such as "900 workers", or raises."""
    needed = _OWN_DESCRIPTORS + count
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > soft and needed > (hard := raise_descriptor_limit()):
        raise ResourceExhaustedError(
            f"{users} need {needed:,} open files here, but the hard limit is {hard:,}; "
            f"raise it with `ulimit -n {needed}` as root, systemd's LimitNOFILE or Docker's "
            "--ulimit nofile"
        )
