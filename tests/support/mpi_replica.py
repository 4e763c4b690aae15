"""One rank of a test of the MPI carrier. Each rank is a host of its own."""

from mpi4py import MPI
from scripted_devices import Script, check_every_collective, every_collective, no_host_call, program

from transport.device import Device
from transport.launch import Launcher
from transport.links import WINDOW_BYTES
from transport.memory import DeviceMemory
from transport.mpi import MpiCarrier
from transport.network import Network


def main(world):
    memory, network = DeviceMemory.create(), Network(MpiCarrier(world.Dup()))
    peers = world.allgather(network.address)
    peers[world.rank] = memory
    device = Device(memory, world.rank, crowded=True, network=network)
    device.connect(peers, hosts=range(world.size))
    sites = every_collective(world.size, [0, 36, 200_000])
    sites += every_collective(world.size, [3 * WINDOW_BYTES])[:1]
    device.bind(
        0, program(sites), script := Script(sites, check_every_collective), no_host_call, ()
    )
    launcher = Launcher([memory])
    launcher.start(1, 0, 0, 0, b"")
    assert launcher.join(100), memory.status()
    assert not launcher.outcomes()[0].code, (script.error, device.failure)
    world.barrier()
    device.close()
    network.close()
    print("agreed")


if __name__ == "__main__":
    main(MPI.COMM_WORLD)
