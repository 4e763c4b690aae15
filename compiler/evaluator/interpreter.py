"""Runs computations in NumPy: the reference for compiled code, and the folder of constants."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.evaluator.mailboxes import Mailboxes
from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.op import Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, as_host_value, flatten, shape_of, unflatten
from compiler.ops.control import vectorized
from compiler.ops.structure import parameter
from compiler.passes.bind_replicas import bind_replicas
from compiler.passes.rewrite import rewrite


class Evaluation:
    """One replica's run: what an op's `evaluate` can ask for beyond its operands."""

    def __init__(
        self, replica: int = 0, replicas: int = 1, seed: int = 0, mailboxes: Mailboxes | None = None
    ) -> None:
        self.replica = replica
        self.replicas = replicas
        self.seed = seed
        self.draws = 0
        self.mailboxes = mailboxes or Mailboxes()
        self._vectorized: dict[tuple[Computation, tuple[int, ...]], Computation | None] = {}

    def draw(self) -> int:
        """Counts a random operation, and says how many came before it."""
        self.draws += 1
        return self.draws - 1

    def call(self, computation: Computation, *arguments: HostValue) -> HostValue:
        values = dict(zip(computation.parameters, arguments, strict=True))
        users = computation.users
        for instruction in computation.instructions:
            if instruction not in values:
                operands = [values[x] for x in instruction.operands]
                values[instruction] = self.step(instruction, operands)
            for operand in instruction.operands:
                if users[operand][-1] is instruction and operand is not computation.root:
                    values.pop(operand, None)
        return values[computation.root]

    def step(self, instruction: Instruction, operands: Sequence[HostValue]) -> HostValue:
        """The value of one instruction, given those of its operands."""
        if type(instruction.op).evaluate is Op.evaluate:
            return self.call(_expansion(instruction), *operands)
        with np.errstate(all="ignore"):
            value = instruction.op.evaluate(self, instruction, *operands)
        return _checked(instruction, instruction.shape, value)

    def apply(self, function: Computation, *arguments: Array) -> HostValue:
        """A function of scalars at every place of arrays that broadcast together."""
        arrays = np.broadcast_arrays(*arguments)
        dims = arrays[0].shape
        if (function, dims) not in self._vectorized:
            self._vectorized[function, dims] = _over_arrays(function, dims)
        if whole := self._vectorized[function, dims]:
            return self.call(whole, *arrays)
        results = [np.empty(dims, leaf.dtype) for leaf in function.root.shape.leaves()]
        for at in np.ndindex(dims):
            value = self.call(function, *(np.asarray(array[at]) for array in arrays))
            for result, leaf in zip(results, flatten(value)):
                result[at] = leaf
        return unflatten(function.root.shape, results)


def _parameters(shapes: Iterable[Shape]) -> list[Instruction]:
    return [parameter(number=number, shape=shape) for number, shape in enumerate(shapes)]


def _over_arrays(function: Computation, dims: tuple[int, ...]) -> Computation | None:
    parameters = _parameters(p.shape.with_dims(dims) for p in function.parameters)
    root = vectorized(function, parameters, dims)
    if root is None and not function.has_effect:  # copies and bitcasts expand to pointwise ops
        root = vectorized(rewrite(function, lambda i: i.op.expand(i)), parameters, dims)
    return None if root is None else Computation(function.name, parameters, root)


def _expansion(instruction: Instruction) -> Computation:
    parameters = _parameters(x.shape for x in instruction.operands)
    root = instruction.op.expand(instruction.remade(parameters))
    assert root is not None, f"{instruction.op.name} has neither a reference nor an expansion"
    return Computation(instruction.op.name, parameters, root)


def _checked(instruction: Instruction, shape: Shape, value: HostValue) -> HostValue:
    """The value with NumPy's scalars as arrays. A reference that breaks its shape rule is a bug."""
    if shape.is_tuple:
        pairs = zip(shape.elements, value, strict=True)
        return tuple(_checked(instruction, element, item) for element, item in pairs)
    if shape.is_token:
        return None
    array = np.asarray(value)
    assert (array.dtype, array.shape) == (shape.dtype, shape.dims), (
        f"{instruction} evaluated to {array.dtype}{array.shape}"
    )
    return array


def evaluate(
    computation: Computation,
    arguments: Sequence[object] = (),
    *,
    seed: int = 0,
    infeed: Iterable[object] = (),
    outfeed: list[HostValue] | None = None,
) -> HostValue:
    """The result on a single replica. It reads `infeed` in order, and appends to `outfeed`."""
    run = Evaluation(seed=seed)
    for value in infeed:
        run.mailboxes.put(("infeed", 0), as_host_value(value))
    result = run.call(bind_replicas(computation, 1), *_arguments(computation, arguments))
    if outfeed is not None:
        outfeed += run.mailboxes.drain(("outfeed", 0))
    return result


def evaluate_replicas(
    computation: Computation,
    arguments: Sequence[Sequence[object]],
    *,
    seed: int = 0,
    mailboxes: Mailboxes | None = None,
) -> list[HostValue]:
    """Each replica's result, given each one's arguments. `mailboxes` holds feeds and channels."""
    return evaluate_parallel({computation: arguments}, seed=seed, mailboxes=mailboxes)[0]


def evaluate_parallel(
    instances: Mapping[Computation, Sequence[Sequence[object]]],
    *,
    seed: int = 0,
    mailboxes: Mailboxes | None = None,
) -> list[list[HostValue]]:
    """`evaluate_replicas` for computations that run together and talk over channels."""
    mailboxes = mailboxes or Mailboxes()
    tasks = []
    for computation, arguments in instances.items():
        bound = bind_replicas(computation, len(arguments))
        for replica, given in enumerate(arguments):
            run = Evaluation(replica, len(arguments), seed, mailboxes)
            tasks.append(functools.partial(run.call, bound, *_arguments(computation, given)))
    results = iter(mailboxes.run_together(tasks))
    return [[next(results) for _ in arguments] for arguments in instances.values()]


def _arguments(computation: Computation, given: Sequence[object]) -> list[HostValue]:
    """Host values that fit the parameters. None stands for a token."""
    if len(given) != len(computation.parameters):
        raise InvalidArgumentError(
            f"{computation.name} takes {len(computation.parameters)} argument(s), got {len(given)}"
        )
    values = [None if value is None else as_host_value(value) for value in given]
    for number, (declared, value) in enumerate(zip(computation.parameters, values)):
        if shape_of(value) != declared.shape:
            where = f" ({declared.source})" if declared.source else ""
            raise InvalidArgumentError(
                f"Invalid argument shape for argument {number}{where}, "
                f"expected {declared.shape}, got {shape_of(value)}"
            )
    return values


def _first_variable(instructions: Iterable[Instruction], known: int = 0) -> Instruction | None:
    """One that keeps these from being constant, if the first `known` parameters are."""
    for instruction in instructions:
        if instruction.op is parameter:
            if instruction["number"] >= known:
                return instruction
        elif not instruction.op.constant_foldable or instruction.op.has_effect(instruction):
            return instruction
        callees = dict.fromkeys(c for called in instruction.called for c in called.walk())
        for inner in (i for callee in callees for i in callee.instructions):
            is_pure = inner.op.constant_foldable and not inner.op.has_effect(inner)
            if not is_pure and inner.op is not parameter:
                return inner
    return None


def is_constant(instruction: Instruction, known_parameters: int = 0) -> bool:
    """Whether its value is fixed once the first `known_parameters` parameters are."""
    return _first_variable(post_order([instruction]), known_parameters) is None


def compute_constant(source: Instruction | Computation) -> HostValue:
    """The value of an instruction, or of a computation's root, that depends on nothing outside."""
    root = source.root if isinstance(source, Computation) else source
    if variable := _first_variable(post_order([root])):
        raise InvalidArgumentError(
            f"{root.label} is not constant: it depends on {variable.label}. Parameters, random "
            "numbers, feeds, channels, collectives and replica ids are known only while running"
        )
    return Evaluation().call(Computation("constant", (), root))
