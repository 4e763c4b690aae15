"""The thread that reduces a device's buckets between hosts, while the device goes on computing."""

from __future__ import annotations

import ctypes

from transport.native import buckets, waits
from transport.native.library import native
from transport.native.records import MAX_STARTED_BUCKETS, BucketQueue, BucketRecord, DeviceRecord
from transport.native.waits import HostWaiter, SpinPolicy
from transport.threads import service_thread

# Each of the two threads waits for the other, which may need its core.
_SLEEP_AT_ONCE = SpinPolicy(spin_ns=0, yield_ns=0)
_SLEEP_SECONDS = 60.0  # there is no abort flag to check


class ProgressThread:
    """It is started for the first program that needs it, so a device on one host has none."""

    def __init__(self, device: int) -> None:
        self._device = DeviceRecord.from_address(device)
        self._waiters = [HostWaiter(_SLEEP_AT_ONCE, _SLEEP_SECONDS) for _ in range(2)]
        self._sites = (ctypes.c_int64 * MAX_STARTED_BUCKETS)()
        self._queue = BucketQueue(
            sites=ctypes.addressof(self._sites), waiter=self._waiters[0].address
        )
        arguments = device, ctypes.addressof(self._queue), self._waiters[1].address
        self._thread = service_thread("replica-buckets", native(buckets.serve_buckets), *arguments)
        self._thread.start()
        self._device.buckets = ctypes.addressof(self._queue)

    def next_bucket(self) -> BucketRecord | None:
        """The bucket that follows the one being reduced, if it has been started."""
        address = native(buckets.next_bucket)(ctypes.addressof(self._queue))
        return BucketRecord.from_address(address) if address else None

    def close(self) -> None:
        """Ends the thread. No run may be going on."""
        self._device.buckets, self._waiters[1].stop.value = 0, 1
        while self._thread.is_alive():
            native(waits.wake)(ctypes.addressof(self._queue.started))
            self._thread.join(0.005)
