"""`compile_module`: StableHLO and XLA's options in, a `CompiledModule` out.

The large constants are cut out first, so nothing else reads them, and the compile cache serves a
module whatever their values. It is asked by the bytes that remain, and then by the module without
its debug locations, which differ when a script is edited or another calls the same function.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgpack

from compiler.collector import collector_paused
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.runtime.cache import Cache
from compiler.runtime.serialization import from_plain, to_plain
from replica.jax.compilation import xla
from replica.jax.compilation.bytecode import UnreadableError, split_artifact
from replica.jax.compilation.constants import NotLiftableError, intern_constant
from replica.jax.compilation.module import CompiledModule, build_digest, draft_for_host
from replica.jax.compilation.options import BuildOptions
from replica.jax.compilation.stablehlo import Placement, open_module

if TYPE_CHECKING:
    from compiler.pipeline import Draft
    from replica.jax.compilation.importing import ImportedModule

T = TypeVar("T")

# XLA's partitioner calls Python for these, so the module alone does not decide the result.
_CALLING_PYTHON = b"CustomSPMDPartitioning", b"InspectSharding"


@dataclass(frozen=True)
class _Entry:
    """What the cache holds: a module with no constants, and which of the artifact's it takes.

    Attributes:
        artifact: The one whose lines of source the program's sites name, if it has any sites.
    """

    module: CompiledModule
    constant_numbers: tuple[int, ...]
    constant_shapes: tuple[Shape, ...]
    artifact: bytes = b""


class ModuleDraft(NamedTuple):
    """A module whose program may lack its object code, and a function that waits for all of it."""

    outline: CompiledModule
    finish: Callable[[], CompiledModule]

    @staticmethod
    def finished(module: CompiledModule) -> ModuleDraft:
        return ModuleDraft(module, lambda: module)


def compile_module(code: bytes, options: bytes, donate: Collection[int] = ()) -> CompiledModule:
    """Compiles a StableHLO portable artifact with a serialized `CompileOptionsProto`.

    `donate` numbers more parameters to donate than the module does. Any threads may call this at
    once. It uses none of JAX's backends.
    """
    return draft_module(code, options, donate).finish()


def draft_module(
    code: bytes, options: bytes, donate: Collection[int] = (), *, for_workers: bool = False
) -> ModuleDraft:
    """`compile_module`, up to the point after which nothing can be wrong with the module.

    With `for_workers`, a module for several devices gets a program too, for workers like this host.
    """
    build = BuildOptions.parse(options)
    compilation = _Compilation(build, donate, for_workers or len(build.devices) == 1)
    entry, tensors = _without_large_constants(code, compilation.find_or_draft)
    taken = (tensors[number] for number in entry.constant_numbers)
    constants = list(map(intern_constant, taken, entry.constant_shapes))
    outline = replace(
        entry.module,
        fingerprint=_digest(entry.module.fingerprint.encode(), *(x.digest for x in constants)),
        devices=build.devices,
        constants=tuple(x.array for x in constants),
    )
    if compilation.computation and not outline.program:  # the cluster is about to compile it
        vars(outline)["computation"] = compilation.computation

    def finish() -> CompiledModule:
        program = compilation.finish(entry).module.program
        return outline if program is outline.program else replace(outline, program=program)

    return ModuleDraft(outline, finish)


def convert_module(code: bytes) -> tuple[ImportedModule, list[Array]]:
    """An artifact's computation, neither partitioned nor compiled, and its large constants."""
    from replica.jax.compilation.importing import import_hlo

    def convert(code: bytes) -> ImportedModule:
        with open_module(code) as module:
            return import_hlo(xla.to_hlo(module))

    imported, tensors = _without_large_constants(code, convert)
    constants = imported.constants.items()
    return imported, [intern_constant(tensors[n], shape).array for n, shape in constants]


def _without_large_constants(
    code: bytes, process: Callable[[bytes], T]
) -> tuple[T, dict[int, memoryview]]:
    """Processes an artifact with all the tensors cut out that parameters can stand for."""
    embedded: set[int] = set()
    while True:
        artifact = split_artifact(code, embedded)
        try:
            return process(artifact.code), artifact.tensors
        except NotLiftableError as error:
            embedded |= error.numbers


class _Compilation:
    """Finds one artifact's entry in the cache, or compiles it.

    Attributes:
        computation: The module's, once it has been read.
    """

    def __init__(self, options: BuildOptions, donate: Collection[int], has_program: bool) -> None:
        self._options, self._donate, self._cache = options, frozenset(donate), Cache.default()
        self._settings = repr((options.key, sorted(self._donate), has_program)).encode()
        self._has_program = has_program
        self.computation: Computation | None = None
        self._draft: Draft | None = None
        self._keys: list[str] = []  # under which the entry is yet to be stored

    def find_or_draft(self, code: bytes) -> _Entry:
        exact_key = _digest(build_digest(), self._settings, code)
        if entry := _load(self._cache, exact_key):
            return entry
        with collector_paused():
            entry = self._translate(code) or self._convert(code)
        program = entry.module.program
        if not any(target in code for target in _CALLING_PYTHON):
            shared_key = _shared_key(entry.module.fingerprint)
            self._keys = [exact_key, shared_key] if program else [exact_key]
        return replace(entry, artifact=code) if program and program.sites else entry

    def finish(self, entry: _Entry) -> _Entry:
        if self._draft:
            entry = replace(entry, module=replace(entry.module, program=self._draft.finish()))
        if self._keys:
            _store(self._cache, entry, *self._keys)
        return entry

    def _find_elsewhere(self, fingerprint: str, code: bytes) -> _Entry | None:
        """The entry of the same module at other lines of source, moved to those of this one."""
        entry = _load(self._cache, _shared_key(fingerprint))
        if not (entry and entry.artifact and entry.module.program):
            return entry
        from replica.jax.compilation.source_lines import with_moved_lines  # slow to load

        program = with_moved_lines(entry.module.program, entry.artifact, code)
        return replace(entry, module=replace(entry.module, program=program)) if program else None

    def _translate(self, code: bytes) -> _Entry | None:
        """The entry for a module that needs nothing of XLA, if this is one."""
        from replica.jax.compilation.importing import import_stablehlo  # slow to load

        options = self._options
        if options.has_overrides:  # which only XLA can check
            return None
        try:
            imported = import_stablehlo(code, options.partitions)
        except UnreadableError:
            return None
        fingerprint = _digest(self._settings, imported.fingerprint.encode())
        if entry := self._find_elsewhere(fingerprint, code):
            return replace(entry, module=replace(entry.module, source=code))
        counts = len(imported.parameters), len(imported.results)
        takes, gives = ([Placement()] * count for count in counts)
        shardings = tuple((xla.REPLICATED,) * count for count in counts)
        return self._compile(imported, code, fingerprint, takes, gives, *shardings)

    def _convert(self, code: bytes) -> _Entry:
        from replica.jax.compilation.importing import import_hlo

        with open_module(code) as module:
            fingerprint = _digest(self._settings, module.text.encode())
            if entry := self._find_elsewhere(fingerprint, code):
                anonymous = xla.without_metadata(entry.module.source)
                return replace(entry, module=replace(entry.module, source=anonymous))
            imported = import_hlo(hlo := xla.to_hlo(module, self._options))
            placements = module.placements(len(imported.parameters), len(imported.results))
        shardings = xla.read_shardings(hlo, len(imported.results))
        return self._compile(imported, hlo, fingerprint, *placements, *shardings)

    def _compile(
        self,
        imported: ImportedModule,
        source: bytes,
        fingerprint: str,
        takes: Sequence[Placement],
        gives: Sequence[Placement],
        *shardings: tuple[bytes, ...],
    ) -> _Entry:
        """`shardings` are the parameters' and the results', which count if it is partitioned."""
        options = self._options
        self.computation = computation = imported.flattened(options.replicas, options.partitions)
        module = CompiledModule(
            name=computation.name,
            fingerprint=fingerprint,
            devices=(),
            replicas=options.replicas,
            partitions=options.partitions,
            parameters=tuple(map(Placement.of, takes, imported.parameters)),
            results=tuple(map(Placement.of, gives, imported.results)),
            donated=tuple(sorted(imported.donated | self._donate)),
            parameter_shardings=shardings[0] if options.partitions > 1 else None,
            result_shardings=shardings[1] if options.partitions > 1 else None,
            parameter_memory_kinds=tuple(place.memory_kind for place in takes),
            result_memory_kinds=tuple(place.memory_kind for place in gives),
            constants=(),
            program=None,
            source=source,
            ordered_callbacks=imported.ordered_callbacks,
            has_impure_callbacks=imported.has_impure_callbacks,
        )
        if self._has_program:
            self._draft = draft_for_host(module, computation)
            module = replace(module, program=self._draft.outline)
        return _Entry(module, (*imported.constants,), (*imported.constants.values(),))


def _shared_key(fingerprint: str) -> str:
    return _digest(build_digest(), fingerprint.encode())


def _load(cache: Cache, key: str) -> _Entry | None:
    data = cache.get(key)
    return None if data is None else from_plain(msgpack.unpackb(data), _Entry)


def _store(cache: Cache, entry: _Entry, *keys: str) -> None:
    data = msgpack.packb(to_plain(entry, _Entry, []))
    if len(data) <= cache.max_entry_bytes:
        for key in keys:
            cache.put(key, data)


def _digest(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.hexdigest()
