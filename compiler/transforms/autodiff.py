"""The backward sweep over a function, through tuples, scans, branches and each op's own rule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from compiler.errors import UnimplementedError
from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import substitute
from compiler.hlo.shape import Shape
from compiler.hlo.types import Kind
from compiler.ops.control import while_
from compiler.ops.elementwise import abs_, compared, conjugated, converted, multiply, selected, sqrt
from compiler.ops.no_ops import stop_gradient
from compiler.ops.scan import scan, split_operands
from compiler.ops.structure import full_like, get_tuple_element, members, tuple_
from compiler.ops.traits import Movement
from compiler.transforms.cotangents import (
    Cotangent,
    accumulate,
    as_cotangent,
    instantiate,
    non_zeros,
    parts_of,
    round_to,
)
from compiler.transforms.subgraphs import (
    extract_function,
    if_else,
    is_if_else,
    placeholder,
    untupled,
    upstream,
)


def with_gradient(function: Computation, wanted: Sequence[bool]) -> Computation:
    """A function that gives the same results, then the first's gradient in each wanted parameter.

    `function` takes arrays and returns a flat tuple that starts with a scalar.
    """
    sweep = _swept(function, wanted, {0: full_like(members(function.root)[0], 1)}, {})
    gradients = [
        instantiate(sweep.cotangents.get(number), x.shape)
        for number, x in enumerate(function.parameters)
        if wanted[number]
    ]
    results, in_order = [*sweep.results, *gradients], [*sweep.forward, *sweep.backward]
    return extract_function(f"{function.name}_gradient", function.parameters, results, in_order)


@dataclass(frozen=True)
class _Sweep:
    """A function and its pullback as one graph, over the function's own parameters."""

    forward: list[Instruction]  # its loops and branches also give what `backward` reads
    results: list[Instruction]
    backward: list[Instruction]
    cotangents: dict[int, Instruction]  # by parameter, where not zero

    @property
    def effects(self) -> list[Instruction]:
        return [x for x in self.backward if x.has_effect]

    def residuals(self, at_hand: Iterable[Instruction]) -> list[Instruction]:
        """The forward values to keep for the backward part, which can also read those `at_hand`."""
        forward, free = set(self.forward), set(at_hand)

        def is_kept(x: Instruction) -> bool:
            if x in free or not x.shape.is_array:
                return False
            if x.op is get_tuple_element:
                return x.operands[0] in forward
            return x in forward and not _is_remade_for_nothing(x)

        return upstream([*self.effects, *self.cotangents.values()], is_kept).boundary


def _is_remade_for_nothing(x: Instruction) -> bool:
    """Constants are, and so are views, but keeping a whole array for a corner of it is waste."""
    if isinstance(x.op, Movement):
        return 8 * x.shape.size >= x.operands[0].shape.size
    return not x.operands and x.op.constant_foldable


def _swept(
    function: Computation,
    wanted: Sequence[bool],
    seeds: Mapping[int, Instruction],
    earlier: Mapping[int, Instruction],
) -> _Sweep:
    """Pulls the cotangents of some results, `seeds`, back to the wanted parameters.

    The cotangent of a parameter is added to its entry in `earlier`, if it has one, in that type.
    """
    varied, results = _varied(function, wanted), members(function.root)
    totals: dict[Instruction, Cotangent] = {function.parameters[n]: x for n, x in earlier.items()}
    for number, seed in seeds.items():
        if results[number] in varied:
            totals[results[number]] = accumulate(totals.get(results[number]), seed)
    known = {*function.instructions, *seeds.values(), *earlier.values()}
    backward: list[Instruction] = []
    stand_ins: dict[Instruction, Instruction] = {}
    for x in reversed(function.instructions):
        if x.operands and non_zeros(totals.get(x)):
            sums, stand_ins[x] = _passed_on(x, totals, varied)
            known.add(stand_ins[x])
            for made in post_order(non_zeros(sums), known):
                made.source = made.source or x.source
                known.add(made)
                backward.append(made)
    reached = {n: totals.get(x) for n, x in enumerate(function.parameters)}
    cotangents = {
        n: x if n in earlier else converted(x, function.parameters[n].shape.type)
        for n, x in reached.items()
        if isinstance(x, Instruction) and x is not earlier.get(n)
    }
    backward += post_order(cotangents.values(), known)
    sweep = _Sweep([*function.instructions], results, backward, cotangents)
    return _with_stand_ins(sweep, stand_ins)


def _with_stand_ins(sweep: _Sweep, stand_ins: Mapping[Instruction, Instruction]) -> _Sweep:
    """Puts the loops and branches that keep residuals in the place of those that do not."""
    new: dict[Instruction, Instruction] = {}
    forward = []
    for old in sweep.forward:
        stand_in = stand_ins.get(old, old)
        stand_in.source = old.source
        made = post_order([stand_in], new)
        substitute(made, new)
        new[old] = new[stand_in]
        forward += [new[x] for x in made]
    substitute(sweep.backward, new)
    return _Sweep(
        forward,
        [new.get(x, x) for x in sweep.results],
        [new[x] for x in sweep.backward],
        {number: new.get(x, x) for number, x in sweep.cotangents.items()},
    )


def _varied(function: Computation, wanted: Sequence[bool]) -> set[Instruction]:
    """The values that depend smoothly on the wanted parameters."""
    varied = {x for x, is_wanted in zip(function.parameters, wanted) if is_wanted}
    for x in function.instructions:
        is_reached = x.op is not stop_gradient and not varied.isdisjoint(x.operands)
        if is_reached and any(leaf.type.kind in Kind.INEXACT for leaf in x.shape.leaves()):
            varied.add(x)
    return varied


def _passed_on(
    x: Instruction, totals: dict[Instruction, Cotangent], varied: set[Instruction]
) -> tuple[Cotangent, Instruction]:
    """Adds the cotangent of `x` to its operands' totals. Gives the new sums, and x's stand-in."""
    if x.op is get_tuple_element:  # in place, or reading all of a tuple would be quadratic
        [whole], index = x.operands, x["index"]
        parts = totals[whole] = parts_of(totals.get(whole) or [None] * len(whole.shape.elements))
        parts[index] = accumulate(parts[index], totals[x])
        return parts[index], x
    cotangent, operands = round_to(totals[x], x.shape), x.operands
    if (bypass := _past_root(x, cotangent)) is not None:
        operands, stand_in = bypass[:1], x
        shares: Sequence[Cotangent] = bypass[1:]
    else:
        shares, stand_in = _pulled_back(x, cotangent, varied)
    for operand, share in zip(operands, shares):
        if operand in varied:
            share = round_to(share, operand.shape) if x.op is scan else share
            totals[operand] = accumulate(totals.get(operand), share)
    made = [*shares] if x.op is scan else []
    return [*made, *map(totals.get, operands)], stand_in


def _past_root(x: Instruction, cotangent: Cotangent) -> tuple[Instruction, Instruction] | None:
    """For the square of a root or of a complex magnitude: what is under that, and its cotangent.

    The square is smooth at zero, as in `norm(x) ** 2`, though the root is not.
    """
    if x.op is not multiply or x.operands[0] is not x.operands[1]:
        return None
    assert isinstance(cotangent, Instruction)
    root = x.operands[0]
    if root.op is sqrt:
        return root.operands[0], selected(compared(root, root, "EQ"), cotangent, math.nan)
    if root.op is abs_ and (z := root.operands[0]).shape.type.is_complex:
        return z, converted(cotangent * 2, z.shape.type) * conjugated(z)
    return None


def _pulled_back(
    x: Instruction, cotangent: Cotangent, varied: set[Instruction]
) -> tuple[Sequence[Cotangent], Instruction]:
    """The operands' cotangents, and what must run in place of `x` for them to be computed."""
    if x.op is tuple_:
        return parts_of(cotangent), x
    if x.op is scan:
        return _through_loop(x, parts_of(cotangent), [o in varied for o in x.operands])
    if x.op is while_:
        raise UnimplementedError(
            f"{x.source or x.label}: a while_loop has no gradient, since its number of trips "
            "is unknown; use scan, or stop_gradient on its result"
        )
    if is_if_else(x):
        wanted = [o in varied for o in members(x.operands[1])]
        return _through_branches(x, parts_of(cotangent), wanted)
    shares = x.op.gradient(x, instantiate(cotangent, x.shape), [o in varied for o in x.operands])
    return [as_cotangent(share) for share in shares], x


def _through_loop(
    loop: Instruction, cotangent: list[Cotangent], wanted: Sequence[bool]
) -> tuple[list[Cotangent], Instruction]:
    """The forward scan stacks each step's residuals, and one in the other direction reads them."""
    step, operands = loop["step"], loop.operands
    carries, sliced, fixed = split_operands(loop, range(len(operands)))
    totals = {n: placeholder(_wide(operands[n].shape)) for n in fixed if wanted[n]}
    seeds, sweep = _swept_step(loop, wanted, cotangent, totals)
    summed = [n for n in fixed if n in sweep.cotangents]
    invariant = _invariant(sweep.forward, [step.parameters[n] for n in carries + sliced])
    kept = sweep.residuals([*invariant, *(step.parameters[n] for n in sliced)])
    keeping = extract_function(step.name, step.parameters, [*sweep.results, *kept], sweep.forward)
    forward = loop.clone(operands, step=keeping)
    stacks = members(forward)[len(sweep.results) :]

    # Each of these maps what the backward step reads to the operand that supplies it.
    given = {seeds[n]: instantiate(cotangent[n], loop.shape.elements[n]) for n in seeds}
    carried = {seeds[n]: given[seeds[n]] for n in carries if n in seeds}
    carried |= {totals[n]: full_like(totals[n], 0) for n in summed}
    rows = {seed: x for seed, x in given.items() if seed not in carried} | dict(zip(kept, stacks))
    rows |= {step.parameters[n]: operands[n] for n in sliced}
    inputs = carried | rows | {step.parameters[n]: operands[n] for n in fixed}
    results = {
        n: instantiate(sweep.cotangents.get(n), seeds[n].shape) for n in carries if n in seeds
    }
    results |= {n: sweep.cotangents[n] for n in summed + sliced if n in sweep.cotangents}
    pullback = extract_function(
        f"{step.name}_pullback", [*inputs], [*results.values()], sweep.effects
    )
    backward = scan(
        *inputs.values(),
        step=pullback,
        carries=len(carried),
        sliced=len(rows),
        length=loop["length"],
        reverse=not loop["reverse"],
    )
    shares = dict(zip(results, members(backward)))
    return [shares.get(n) for n in range(len(operands))], forward


def _wide(shape: Shape) -> Shape:
    return shape.with_type(shape.type.arithmetic)


def _swept_step(
    loop: Instruction,
    wanted: Sequence[bool],
    given: Sequence[Cotangent],
    totals: Mapping[int, Instruction],
) -> tuple[dict[int, Instruction], _Sweep]:
    """The sweep of one step, with a seed for each result whose cotangent can ever be non-zero."""
    step, carries = loop["step"], loop["carries"]
    results = members(step.root)
    while True:  # a carry that starts as a constant may come to depend on what is wanted
        varied = _varied(step, wanted)
        joining = [n for n in range(carries) if results[n] in varied and not wanted[n]]
        if not joining:
            break
        wanted = [is_wanted or n in joining for n, is_wanted in enumerate(wanted)]
    live = {n for n, x in enumerate(given) if x is not None and (n >= carries or wanted[n])}
    while True:  # and one that nobody reads at the end may feed one that is read
        seeds = {n: placeholder(results[n].shape) for n in sorted(live)}
        sweep = _swept(step, wanted, seeds, totals)
        reached = {n for n in sweep.cotangents if n < carries}
        if reached <= live:
            return seeds, sweep
        live |= reached


def _invariant(body: Sequence[Instruction], changing: Sequence[Instruction]) -> list[Instruction]:
    """The instructions of a loop body that give the same value on every trip."""
    moving = set(changing)
    for x in body:
        if x.has_effect or not moving.isdisjoint(x.operands):
            moving.add(x)
    return [x for x in body if x not in moving]


def _through_branches(
    choice: Instruction, cotangent: list[Cotangent], wanted: Sequence[bool]
) -> tuple[list[Cotangent], Instruction]:
    """Each forward branch also returns its residuals, and zeros for those of the other."""
    predicate, operands = choice.operands[0], members(choice.operands[1])
    functions = [untupled(branch) for branch in choice.called]
    seeds = {n: placeholder(x.shape) for n, x in enumerate(cotangent) if isinstance(x, Instruction)}
    sweeps = [_swept(function, wanted, seeds, {}) for function in functions]
    kept = [sweep.residuals(f.parameters) for f, sweep in zip(functions, sweeps)]
    reached = sorted({n for sweep in sweeps for n in sweep.cotangents})
    keeping, pullbacks = [], []
    for f, sweep, own in zip(functions, sweeps, kept):
        given = [x if group is own else full_like(x, 0) for group in kept for x in group]
        keeping.append(
            extract_function(f.name, f.parameters, [*sweep.results, *given], sweep.forward)
        )
        taken = [x if group is own else placeholder(x.shape) for group in kept for x in group]
        inputs = [*f.parameters, *seeds.values(), *taken]
        results = [instantiate(sweep.cotangents.get(n), operands[n].shape) for n in reached]
        pullbacks.append(extract_function(f"{f.name}_pullback", inputs, results, sweep.effects))
    forward = if_else(predicate, keeping, operands)
    arguments = [*operands, *non_zeros(cotangent), *members(forward)[len(cotangent) :]]
    shares = dict(zip(reached, members(if_else(predicate, pullbacks, arguments))))
    return [None, [shares.get(n) for n in range(len(operands))], None], forward
