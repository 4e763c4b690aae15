"""The CPU targets that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from compiler.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from compiler.hlo.types import ElementType
from compiler.lir.tuning import DEFAULT_TUNING, Tuning


@dataclass(frozen=True)
class Target:
    """A microarchitecture level. Its code gives the same bits on every CPU of that level."""

    name: str
    architecture: str
    cpu: str  # LLVM's name
    needs: frozenset[str] = field(repr=False)  # LLVM's names for the features that a host needs
    vector_bytes: int
    tile_rows: int  # a matmul's register tile is this many rows by `tile_vectors` vectors
    tile_vectors: int
    has_fma: bool
    has_half_conversion: bool
    has_rounding: bool  # floor, ceil and the like are single instructions
    blas_core: str  # OpenBLAS's name for the newest kernels that all these CPUs run
    tuning: Tuning = DEFAULT_TUNING
    extensions: tuple[str, ...] = ()  # those of `needs` that `cpu` lacks

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def widths(self) -> tuple[int, ...]:
        """The sizes of vector that are worth using, in bytes. Short rows suit the narrower."""
        return (64, 32) if self.vector_bytes == 64 else (self.vector_bytes,)

    def lanes(self, type: ElementType) -> int:
        """How many elements one register holds while computing."""
        return self.vector_bytes // type.real.arithmetic.bytes

    def runs(self, other: Target) -> bool:
        """Whether code for `other` runs on this target's CPUs."""
        return other.architecture == self.architecture and other.needs <= self.needs

    def extended(self, name: str, *features: str) -> Target:
        """This level with more instructions."""
        needs = self.needs.union(features)
        return replace(self, name=f"{self.name}-{name}", needs=needs, extensions=features)


_V2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

_AVX2 = Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 6, 2, True, True, True, "Haswell")
_AVX512 = Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 6, 4, True, True, True, "SkylakeX")
_NEON = Target("aarch64", "aarch64", "generic", frozenset(), 16, 6, 4, True, True, True, "ARMV8")
_REORDERING = Tuning(reorders_few_rows=True)

# Within an architecture, from oldest to newest. Of the extensions, only bf16 changes any bits.
TARGETS = (
    Target("x86-64", "x86_64", "x86-64", frozenset(), 16, 4, 2, False, False, False, "Prescott"),
    Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 4, 2, False, False, True, "Nehalem"),
    _AVX2,
    _AVX2.extended("vnni", "avxvnni"),
    _AVX512,
    _AVX512.extended("vnni", "avx512vnni"),
    replace(_AVX512.extended("bf16", "avx512vnni", "avx512bf16"), tuning=_REORDERING),
    _NEON,
    _NEON.extended("dotprod", "dotprod"),
    replace(_NEON.extended("bf16", "dotprod", "bf16"), tuning=_REORDERING),
)
# LLVM does not look for these on Linux. Each is a bit of AT_HWCAP or of AT_HWCAP2.
_ARM_CAPABILITIES = {"dotprod": (16, 1 << 20), "bf16": (26, 1 << 14)}


def target_named(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    known = ", ".join(target.name for target in TARGETS)
    raise InvalidArgumentError(f"unknown CPU target {name!r}; the targets are {known}")


@functools.cache
def native_target() -> Target:
    """The newest target that this machine runs."""
    import llvmlite.binding  # slow to load, and not needed to name a target

    present = {name for name, on in llvmlite.binding.get_host_cpu_features().items() if on}
    if platform.machine() == "aarch64":
        entry = ctypes.CDLL(None).getauxval
        present |= {name for name, (key, bit) in _ARM_CAPABILITIES.items() if entry(key) & bit}
    for target in reversed(TARGETS):
        if target.architecture == platform.machine() and target.needs <= present:
            return target
    raise UnimplementedError(f"replica runs on x86_64 and aarch64, not on {platform.machine()}")


def host_target() -> Target:
    """The target that `REPLICA_TARGET` pins, or else the newest that this machine runs."""
    native, pinned = native_target(), os.environ.get("REPLICA_TARGET")
    target = target_named(pinned) if pinned else native
    if not native.runs(target):
        raise FailedPreconditionError(
            f"REPLICA_TARGET asks for {target.name}, but this machine is {native.name}"
        )
    return target


def common_target(targets: Iterable[Target]) -> Target:
    """The newest target that all of these run."""
    distinct = set(targets)
    for candidate in reversed(TARGETS):
        if all(target.runs(candidate) for target in distinct):
            return candidate
    names = " and ".join(sorted(target.name for target in distinct))
    raise FailedPreconditionError(f"one cluster cannot mix the architectures of {names}")
