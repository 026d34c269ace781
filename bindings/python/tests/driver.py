"""The CUDA driver as a host program calls it, and the simulator's controls.

The Python, UCX and NIXL tests and the benchmarks all use this file, through links to it.
Run as a program, it prints the misuse that the simulator has seen.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_uint32, c_uint64
from typing import Any, Self, TypeVar

_CHOICE = os.environ.get("CIC_TEST_DRIVER", "").lower()
assert _CHOICE in ["", "sim", "simulator", "real"], "CIC_TEST_DRIVER is neither real nor sim"
IS_REAL = _CHOICE == "real"

MIB = 1 << 20
CHUNK = 2 * MIB
PATIENCE = 30  # Seconds; generous, for a loaded machine.

PINNED = ON_DEVICE = 1
BY_FD, BY_FABRIC = 1, 8
READ, READ_WRITE = 1, 3
NOT_PERMITTED, NOT_SUPPORTED = 800, 801

T = TypeVar("T")


class Lacking(Exception):
    """This machine cannot run the test."""


def simulator_only(test: Any) -> Any:
    import pytest  # Most processes that import this file run no test, and pytest loads slowly.

    return pytest.mark.skipif(IS_REAL, reason="needs the simulator's controls")(test)


def eventually(condition: Callable[[], T]) -> T:
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.002)
    return value


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ.get("CUDA_IPC_CACHE_DRIVER", "libcuda.so.1"))


@functools.cache
def _initialised() -> ctypes.CDLL:
    assert library().cuInit(0) == 0, "the driver finds no GPU"
    return library()


def call(name: str, *args: Any) -> None:
    code = getattr(_initialised(), name)(*(c_uint64(a) if isinstance(a, int) else a for a in args))
    if code in [NOT_PERMITTED, NOT_SUPPORTED] and not is_simulated():
        raise Lacking(f"{name} gives {code} on this driver")
    assert code == 0, f"{name} gave {code}"


def get(name: str, *args: Any) -> int:
    """Calls a function whose first argument receives its result."""
    out = c_uint64()
    call(name, byref(out), *args)
    return out.value


@functools.cache
def context(device: int) -> int:
    if device >= get("cuDeviceGetCount"):
        raise Lacking(f"it needs {device + 1} GPUs")
    return get("cuDevicePrimaryCtxRetain", device)


def use_device(device: int) -> None:
    call("cuCtxSetCurrent", context(device))


def _properties(handle_type: int) -> Any:
    """Those of a chunk and of a pool begin alike."""
    return (c_uint32 * 22)(PINNED, handle_type, ON_DEVICE, get("cuCtxGetDevice"))


def reserve(size: int) -> int:
    return get("cuMemAddressReserve", size, 0, 0, 0)


def map_chunk(ptr: int, handle_type: int = BY_FD) -> None:
    """Maps a new chunk there, for the current device to read and write."""
    chunk = get("cuMemCreate", CHUNK, _properties(handle_type), 0)
    call("cuMemMap", ptr, CHUNK, 0, chunk, 0)
    call("cuMemRelease", chunk)
    access = (c_int * 3)(ON_DEVICE, get("cuCtxGetDevice"), READ_WRITE)
    call("cuMemSetAccess", ptr, CHUNK, access, 1)


def allocate(size: int, kind: str = "legacy") -> int:
    """On the current device. The other kinds: host, default_pool, and {vmm,pool}_{fd,fabric}."""
    if kind in ["legacy", "host"]:
        return get("cuMemAlloc_v2" if kind == "legacy" else "cuMemAllocHost_v2", size)
    handle_type = BY_FABRIC if kind.endswith("fabric") else BY_FD
    if kind.startswith("vmm"):
        ptr = reserve(size + -size % CHUNK)
        for at in range(ptr, ptr + size, CHUNK):
            map_chunk(at, handle_type)
        return ptr
    if kind == "default_pool":
        ptr = get("cuMemAllocAsync", size, 0)
    else:
        pool = get("cuMemPoolCreate", _properties(handle_type))
        ptr = get("cuMemAllocFromPoolAsync", size, pool, 0)
    call("cuStreamSynchronize", 0)
    return ptr


def free(ptr: int) -> None:
    call("cuMemFree_v2", ptr)


def upload(ptr: int, data: Any) -> None:
    call("cuMemcpyHtoD_v2", ptr, bytes(data), len(data))
    call("cuStreamSynchronize", 0)


def download(ptr: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH_v2", data, ptr, size)
    return data.raw


class Stream:
    """A stream that does not synchronise with the default one, named as PyTorch names it."""

    def __init__(self) -> None:
        self.cuda_stream = get("cuStreamCreate", 1)

    def fill(self, ptr: int, byte: int, size: int) -> None:
        call("cuMemsetD8Async", ptr, byte, size, self.cuda_stream)

    def copy(self, to: int, source: int, size: int) -> None:
        call("cuMemcpyAsync", to, source, size, self.cuda_stream)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.cuda_stream)

    def precede(self, other: int) -> None:
        event = get("cuEventCreate", 2)
        call("cuEventRecord", event, self.cuda_stream)
        call("cuStreamWaitEvent", other, event, 0)
        call("cuEventDestroy_v2", event)


def stall(stream: int) -> None:
    """Holds up a stream for long enough that whoever fails to wait for it sees the old bytes."""
    call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, 100_000)


class Gate:
    """Holds up one stream until it is opened."""

    def __init__(self, stream: Stream) -> None:
        assert not IS_REAL, "a GPU's streams share queues, so a gate could hold up its own opener"
        self._word = allocate(4)
        upload(self._word, bytes(4))
        self._opener = Stream()
        call("cuStreamWaitValue32_v2", stream.cuda_stream, self._word, 1, 0)

    def open(self) -> None:
        call("cuStreamWriteValue32_v2", self._opener.cuda_stream, self._word, 1, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.open()


def is_simulated() -> bool:
    return hasattr(library(), "cuSimControl")


def _ask_simulator(name: str, result_type: type[Any], *args: Any) -> int:
    if not is_simulated():
        raise Lacking("it needs the simulator's controls")
    function = getattr(library(), name)
    function.restype = result_type
    result: int = function(*(a.encode() if isinstance(a, str) else a for a in args))
    assert result >= 0, f"{name} refused {args}"
    return result


def control(text: str, process: str | None = None) -> None:
    _ask_simulator("cuSimControl", c_int, process, text)


def read(what: str, process: str | None = None) -> int:
    """One of the simulator's counts, of calls or of resources."""
    return _ask_simulator("cuSimRead", ctypes.c_int64, process, what)


def violations() -> list[str]:
    text = ctypes.create_string_buffer(1 << 18)
    _ask_simulator("cuSimViolations", ctypes.c_int64, text, c_uint64(len(text)))
    return text.value.decode().splitlines()


if __name__ == "__main__":
    for line in violations():
        print(line)
    if early := read("early_frees"):
        print(f"{early} allocations were freed while an importer had them open")
