"""Shared memory in containers and sandboxes."""

import os
import platform
import socket
import subprocess
import sys

import pytest
from needs import need

from transport.shm import lending
from transport.shm.segments import SharedSegment

ROOTLESS = ["unshare", "--user", "--map-root-user"]
OWNER = """
import sys
from transport.shm.segments import SharedSegment
segment = SharedSegment.create(4096)
(view := segment.map(0, 4096).bytes())[0] = 7
print(segment.locator, flush=True)
input(), segment.lend(), print(flush=True)
input(), print(view[1], flush=True)
"""
BORROWER = """
import sys
from transport.shm.segments import SharedSegment
view = SharedSegment.attach(sys.argv[1]).map(0, 4096).bytes()
view[1] = view[0] + 1
"""
# A seccomp filter on the script's own processes answers madvise(MADV_REMOVE) as gVisor does.
WITHOUT_REMOVE = """
import ctypes, mmap, struct, numpy as np, replica
from transport.shm.segments import SharedSegment
steps = [(0x20, 0, 0, 0), (0x15, 0, 3, 28), (0x20, 0, 0, 32), (0x15, 0, 1, mmap.MADV_REMOVE)]
steps += [(6, 0, 0, 0x50000 + 38), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
page = SharedSegment.create(4096).map(0, 4096)
page.bytes()[0] = 1
page.release(0, 4096)
assert page.bytes()[0] == 1
with replica.local_cluster(3) as client:
    for n in range(4):
        x = np.full((3, 1_000_000 - n), n, np.float32)
        shifted = client.pmap(lambda x: replica.ppermute(replica.psum(x), [(0, 1)]))(x)
        assert (shifted == np.array([[0], [3 * n], [0]])).all()
        client.reset_device()
"""


@pytest.mark.parametrize("more", [[], ["--pid", "--fork", "--mount-proc"]], ids=["user", "pid"])
def test_processes_in_sibling_containers_share_memory(more):
    container = [*ROOTLESS, *more, sys.executable, "-c"]
    need(subprocess.run([*container, ""]).returncode == 0, "needs user namespaces")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*container, OWNER], **pipes) as owner:
        borrower = [*container, BORROWER, owner.stdout.readline().strip()]
        refused = subprocess.run(borrower, capture_output=True, text=True)
        assert "give it a REPLICA_HOST of its own" in refused.stderr
        print(file=owner.stdin, flush=True)
        owner.stdout.readline()
        subprocess.run(borrower, check=True)
        assert owner.communicate("\n")[0] == "8\n"


def test_a_segment_is_lent_only_for_its_name_and_only_until_it_is_closed():
    segment = SharedSegment.create(4096)
    name = segment.locator.split(":")[-1]
    segment.lend()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(lending._address(name))
        link.send(b"another")
        assert socket.recv_fds(link, 1, 1)[:2] == (b"", [])
    os.close(lending.borrow(name))
    segment.close()
    assert lending.borrow(name) is None


@pytest.mark.slow
def test_results_are_right_where_freed_pages_keep_their_contents():
    if platform.machine() != "x86_64":
        pytest.skip("the filter has x86's number for madvise")
    subprocess.run([sys.executable, "-c", WITHOUT_REMOVE], check=True, timeout=150)


def test_large_mappings_are_aligned_and_never_a_multiple_of_256_mib_apart():
    nbytes = (2048 - 2) << 20  # which the kernel would place 2 GiB apart, with room to align
    segment = SharedSegment.create(nbytes)
    ranges = [segment.map(0, nbytes) for _ in range(33)]
    assert len({each.address % (1 << 28) for each in ranges}) == len(ranges)
    assert all(each.address % (2 << 20) == 0 for each in ranges)
    ranges[0].bytes()[-1] = 7
    assert ranges[-1].bytes()[-1] == 7
    segment.close()
