"""The public records of the time that a run took, and of the work in a computation."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StepProfile:
    """The time spent in one kernel, feed or collective, on the replica where it took longest.

    Attributes:
        name: The name of the kernel, feed or collective.
        instructions: The HLO instructions that it carries out.
        sources: The lines that those came from, such as "train.py:12".
        cycles: Ticks of the CPU's time-stamp counter, over all its calls.
        calls: How often it ran.
    """

    name: str
    instructions: tuple[str, ...]
    sources: tuple[str, ...]
    cycles: int
    calls: int


@dataclass(frozen=True)
class ExecutionProfile:
    """The time that a run took on its slowest replica. Printing it gives a table.

    Attributes:
        nanoseconds: The time inside the compiled program.
        cycles: The same in ticks of the CPU's time-stamp counter.
        steps: The time of each kernel, if it was compiled with `CompileOptions(profile=True)`.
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
    """The work in a computation as it was given. A loop's body counts once.

    Attributes:
        flop_count: Its floating-point operations, counted as XLA does.
        transcendental_count: Its evaluations of functions such as `exp`, which `flop_count` omits.
    """

    flop_count: int
    transcendental_count: int


def describe_run(stats: ComputationStats, profile: ExecutionProfile | None, has_loops: bool) -> str:
    """One line in XLA's format. The counts leave out a loop's trips, so a loop gives no rate."""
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
