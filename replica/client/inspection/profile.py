"""What a run took, in all and kernel by kernel."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StepProfile:
    """A kernel, feed or collective. Its figures are those of the replica where it took longest."""

    name: str
    instructions: tuple[str, ...]
    sources: tuple[str, ...]  # "train.py:12"
    cycles: int
    calls: int


@dataclass(frozen=True)
class ExecutionProfile:
    """The slowest replica's time inside the program. Printing it gives a table.

    Attributes:
        cycles: Ticks of the CPU's time-stamp counter.
        steps: Filled in for an executable compiled with `CompileOptions(profile=True)`.
    """

    nanoseconds: int
    cycles: int
    steps: tuple[StepProfile, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.nanoseconds:,} ns, {self.cycles:,} cycles"]
        if self.steps:
            lines.append(f"{'cycles':>15} {'share':>6} {'calls':>9}  instructions")
        for step in sorted(self.steps, key=lambda step: -step.cycles):
            share = step.cycles / max(self.cycles, 1)
            names = ", ".join(step.instructions) or step.name
            where = f" ({', '.join(step.sources)})" if step.sources else ""
            lines.append(f"{step.cycles:15,} {share:6.1%} {step.calls:9,}  {names}{where}")
        return "\n".join(lines)


@dataclass(frozen=True)
class ComputationStats:
    """The work in a computation as it was given. A loop's body counts once."""

    flop_count: int
    transcendental_count: int


def execution_statistics(
    stats: ComputationStats, profile: ExecutionProfile | None, has_loops: bool
) -> str:
    """In XLA's words. The counts leave out a loop's trips, and so give no rate for it."""
    if profile is None or profile.nanoseconds <= 0:
        return "[Execution Statistics] not available."
    gigaflops = (stats.flop_count + stats.transcendental_count) / profile.nanoseconds
    rate = "unknown, as a loop's body is counted once" if has_loops else f"{gigaflops:g}gflop/s"
    return (
        f"[Execution Statistics] flop count: {stats.flop_count}, "
        f"transcendental count: {stats.transcendental_count}, "
        f"compute execution time: {profile.nanoseconds} nsec, "
        f"compute cycles: {profile.cycles}, performance: {rate}"
    )
