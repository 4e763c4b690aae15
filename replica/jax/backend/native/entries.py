"""The routine behind each entry of the API, and the library that holds them all."""

from __future__ import annotations

import functools

import compiler
import transport
from compiler.hlo.types import S32
from compiler.lir.function import Function
from compiler.lir.value import Value
from replica.jax import backend
from replica.jax.backend import records
from replica.jax.backend.api import (
    Args,
    CreateClientArgs,
    DefaultAssignmentArgs,
    DefaultLayoutArgs,
    ErrorCode,
    LookupArgs,
)
from replica.jax.backend.native import (
    blocks,
    buffers,
    events,
    execute,
    python,
    runs,
    state,
    stream,
    transfers,
)
from replica.jax.backend.native.buffers import do_nothing
from replica.jax.backend.records import Buffer, Client, Device, Error, Executable, Memory
from transport.native.library import NativeLibrary, public_routines
from transport.native.routines import (
    Layout,
    NativeRoutine,
    Record,
    check,
    count,
    routine,
    word,
    words,
)

_SELF = ""  # in place of a field: the handle itself

# Most entries only copy words from their handle. Each answer is a field, a constant or a routine.
_GETTERS: dict[Layout, dict[str, list[str | int | NativeRoutine]]] = {
    Error: {"Error_GetCode": ["code"]},
    records.Layout: {"MemoryLayout_Serialize": ["text", 0, do_nothing]},
    Client: {
        "Client_PlatformName": ["platform_name"],
        "Client_ProcessIndex": [0],
        "Client_PlatformVersion": ["platform_version"],
        "Client_Devices": ["devices"],
        "Client_AddressableDevices": ["devices"],
        "Client_AddressableMemories": ["memories"],
    },
    Device: {
        "DeviceDescription_Id": ["id"],
        "DeviceDescription_ProcessIndex": [0],
        "DeviceDescription_Attributes": [0, 0],
        "DeviceDescription_Kind": ["kind"],
        "DeviceDescription_DebugString": ["name"],
        "DeviceDescription_ToString": ["representation"],
        "Device_GetDescription": [_SELF],
        "Device_IsAddressable": [1],
        "Device_LocalHardwareId": ["id"],
        "Device_AddressableMemories": ["memories"],
        "Device_DefaultMemory": ["default_memory"],
        "Device_GetAttributes": [0, 0, 0, do_nothing],
    },
    Memory: {
        "Memory_Id": ["id"],
        "Memory_Kind": ["kind"],
        "Memory_Kind_Id": ["kind_id"],
        "Memory_DebugString": ["name"],
        "Memory_ToString": ["name"],
        "Memory_AddressableByDevices": ["devices"],
    },
    Executable: {
        "Executable_Name": ["name"],
        "Executable_Fingerprint": ["fingerprint"],
        "Executable_NumReplicas": ["replicas"],
        "Executable_NumPartitions": ["partitions"],
        "Executable_NumOutputs": ["results.count"],
        "Executable_OutputElementTypes": ["result_types"],
        "Executable_OutputDimensions": ["result_dims"],
        "Executable_ParameterMemoryKinds": ["parameter_memory_kinds"],
        "Executable_OutputMemoryKinds": ["result_memory_kinds"],
        "Executable_ParameterShardings": ["parameter_shardings"],
        "Executable_OutputShardings": ["result_shardings"],
        "Executable_GetParameterLayouts": ["parameter_layouts.count", "parameter_layouts.start"],
        "Executable_GetOutputLayouts": ["result_layouts.count", "result_layouts.start"],
        "Executable_SizeOfGeneratedCodeInBytes": ["memory_stats.code"],
        "Executable_GetCompiledMemoryStats": ["memory_stats"],
        "Executable_GetCompileOptions": ["options", 0, do_nothing],
        "LoadedExecutable_Fingerprint": ["fingerprint"],
        "LoadedExecutable_IsDeleted": [0],
        "LoadedExecutable_AddressableDevices": ["devices"],
        "LoadedExecutable_AddressableDeviceLogicalIds": ["logical_ids"],
        "LoadedExecutable_GetDeviceAssignment": ["assignment", 0, do_nothing],
    },
    Buffer: {
        "Buffer_ElementType": ["type.element_type"],
        "Buffer_Dimensions": ["type.dims"],
        "Buffer_UnpaddedDimensions": ["type.dims"],
        "Buffer_DynamicDimensionIndices": [0, 0],
        "Buffer_OnDeviceSizeInBytes": ["type.nbytes"],
        "Buffer_MemoryLayout": ["type.order"],
        "Buffer_Device": ["device"],
        "Buffer_Memory": ["memory"],
        "Buffer_IsDeleted": ["is_deleted"],
        "Buffer_IsOnCpu": [1],
        "Buffer_OpaqueDeviceMemoryDataPointer": ["data"],
    },
}

# The entries that Python serves, and the service of each.
_IN_PYTHON = {
    "Client_Compile": "compile",
    "Executable_Serialize": "serialize",
    "Executable_DeserializeAndLoad": "deserialize",
    "Executable_OptimizedProgram": "optimized_program",
    "Executable_GetCostAnalysis": "cost_analysis",
}


def _words_of(handle: Record, answer: str | int | NativeRoutine) -> list[Value]:
    f = handle.address.f
    if isinstance(answer, NativeRoutine):
        return [state.address_of(f, answer)]
    if isinstance(answer, int) or answer == _SELF:
        return [word(f, handle if answer == _SELF else int(answer))]
    *path, field = answer.split(".")
    owner = functools.reduce(Record.part, path, handle)
    return [owner.at(field)[n] for n in range(getattr(owner.layout, field).size // 8)]


def _getter(name: str, layout: Layout, answers: list[str | int | NativeRoutine]) -> NativeRoutine:
    def body(f: Function, args: Record) -> None:
        handle = Record(layout, args.handle)
        if str(answers[0]).startswith("memory_stats"):  # which count the code
            check(runs.await_code(f, handle))
        for number, value in enumerate(v for each in answers for v in _words_of(handle, each)):
            args.at("answer")[number] = value

    return NativeRoutine(name, body, (Args,), is_cold=True)


def _served_by_python(name: str, service: str) -> NativeRoutine:
    return NativeRoutine(name, lambda f, a: f.return_(python.call_service(f, service, a)), (int,))


@routine()
def unimplemented(f: Function) -> None:
    message = "replica's JAX backend does not implement this PJRT call"
    f.return_(events.error_of(f, ErrorCode.UNIMPLEMENTED, message))


@routine(Args)
def _plugin_attributes(f: Function, args: Record) -> None:
    attributes = state.state(f).part("attributes")
    args.handle, args.answer = attributes.start, attributes.count


@routine(CreateClientArgs)
def _create_client(f: Function, args: Record) -> None:
    args.client = state.state(f).client


@routine(LookupArgs)
def _lookup_device(f: Function, args: Record) -> None:
    devices, number = Record(Client, args.client).part("devices"), args.id & 0xFFFFFFFF
    events.fail_if(number >= devices.count, ErrorCode.INVALID_ARGUMENT, "there is no such device")
    args.device = words(devices.start)[number]


@routine(DefaultAssignmentArgs)
def _default_assignment(f: Function, args: Record) -> None:
    with count(f, args.count) as number:
        words(args.assignment).cast(S32)[number] = number.cast(S32)


@routine(DefaultLayoutArgs)
def _default_layout(f: Function, args: Record) -> None:
    f.return_(buffers.row_major(f, args.part("dims").count, args.at("answer")))


_ROUTINES = public_routines(
    blocks, buffers, events, execute, python, runs, state, stream, transfers
)

# A routine that is named as an entry is that entry.
ENTRIES = {
    **{each.name: each for each in _ROUTINES if each.name[0].isupper()},
    **{n: _getter(n, layout, a) for layout, group in _GETTERS.items() for n, a in group.items()},
    **{name: _served_by_python(name, service) for name, service in _IN_PYTHON.items()},
    **dict.fromkeys(["Plugin_Initialize", "Client_Destroy", "Error_ForEachPayload"], do_nothing),
    **dict.fromkeys(["Client_LookupDevice", "Client_LookupAddressableDevice"], _lookup_device),
    "Plugin_Attributes": _plugin_attributes,
    "Client_Create": _create_client,
    "Client_DefaultDeviceAssignment": _default_assignment,
    "Client_GetDefaultLayout": _default_layout,
    "MemoryLayout_Destroy": do_nothing,
    "LoadedExecutable_Destroy": execute.Executable_Destroy,
    ".": unimplemented,
}

LIBRARY = NativeLibrary([*_ROUTINES, *ENTRIES.values()], [compiler, transport, backend])
