"""The table from (computation, replica) to device ordinal, and back."""

from dataclasses import dataclass

from compiler.errors import ResourceExhaustedError
from compiler.validation import check_count, check_index


@dataclass(frozen=True)
class DeviceAssignment:
    """The map from replicas to devices: replica r of computation c is device `c * replicas + r`."""

    replicas: int
    computations: int = 1

    def __post_init__(self) -> None:
        check_count("the replica count", self.replicas)
        check_count("the computation count", self.computations)

    def device_ordinal(self, replica: int, computation: int = 0) -> int:
        """The device that runs one replica of one computation."""
        first = check_index("computation", computation, self.computations) * self.replicas
        return first + check_index("replica", replica, self.replicas)

    def device_ordinals(self, computation: int = 0) -> range:
        """The devices of one computation, in the order of its replicas."""
        first = self.device_ordinal(0, computation)
        return range(first, first + self.replicas)

    def locate(self, device_ordinal: int) -> tuple[int, int]:
        """The (replica, computation) that a device runs."""
        count = self.replicas * self.computations
        computation, replica = divmod(check_index("device", device_ordinal, count), self.replicas)
        return replica, computation

    def describe(self, device_ordinal: int) -> str:
        """How messages name a device: `replica 1`, or `replica 1 of device handle 2`."""
        replica, computation = self.locate(device_ordinal)
        handle = f" of device handle {computation}" if self.computations > 1 else ""
        return f"replica {replica}{handle}"


def assign_devices(replicas: int, computations: int, device_count: int) -> DeviceAssignment:
    """Gives each computation devices of its own."""
    assignment = DeviceAssignment(replicas, computations)
    if replicas * computations > device_count:
        raise ResourceExhaustedError(
            f"{computations} computation(s) of {replicas} replica(s) need "
            f"{replicas * computations} devices, but the cluster has {device_count}"
        )
    return assignment
