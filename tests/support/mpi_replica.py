"""One rank of a test of the MPI backend. Each rank is a host of its own."""

from mpi4py import MPI
from scripted_devices import Script, check_every_collective, every_collective, no_host_call, program

from transport.device.executor import DeviceExecutor
from transport.net.backend import MpiBackend
from transport.net.flow_control import WINDOW_BYTES
from transport.net.network import PeerNetwork
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue


def main(world):
    memory, network = DeviceMemory.create(), PeerNetwork(MpiBackend(world.Dup()))
    peers = world.allgather(network.address)
    peers[world.rank] = memory
    device = DeviceExecutor(memory, world.rank, network=network)
    device.connect(peers, hosts=range(world.size))
    sites = every_collective(world.size, [0, 36, 200_000])
    sites += every_collective(world.size, [3 * WINDOW_BYTES])[:1]
    device.bind(0, program(sites), script := Script(sites, check_every_collective), no_host_call)
    launches = LaunchQueue([memory])
    launches.start(1, 0, 0, b"", b"")
    assert launches.join(100), memory.status()
    assert not launches.outcomes()[0].code, (script.error, device.failure)
    world.barrier()
    device.close()
    network.close()
    print("agreed")


if __name__ == "__main__":
    main(MPI.COMM_WORLD)
