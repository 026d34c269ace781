"""Other libraries' objects, reduced to plain values. Only making an array imports a library."""

import array
import contextlib
import importlib
import math
import operator
import re
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from ._errors import InvalidArgumentError

_ARRAY_CLASSES = (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array"))
_DLPACK_VERSION = (1, 1)
_DLPACK_DEVICES_WITH_STREAMS = (2, 13)  # CUDA and managed memory
_TIME_SETTINGS = ("idle", "timeout", "soft", "hard")
_NO_STREAM = -1


def is_instance(source: object, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def library_name(source: object) -> str | None:
    return next((it for it, name in _ARRAY_CLASSES if is_instance(source, it, name)), None)


def jax_is_calling() -> bool:
    """Whether the native method that calls this was itself called by JAX."""
    caller = sys._getframe().f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith("jax.")


def export(source: Any, stream: int) -> object:
    """Asks an array for its memory, to be used on `stream`: a DLPack capsule, or else a tuple."""
    if hasattr(source, "__dlpack__"):
        has_streams = source.__dlpack_device__()[0] in _DLPACK_DEVICES_WITH_STREAMS
        # JAX takes -1 for a stream's handle.
        if not has_streams or (stream == _NO_STREAM and is_instance(source, "jax", "Array")):
            return _capsule(source, None)
        return _capsule(source, stream)
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is None:
        hint = "; a pointer needs its size" if isinstance(source, int) else ""
        raise TypeError(
            f"{type(source).__name__} has neither __dlpack__ nor __cuda_array_interface__{hint}"
        )
    return _read_interface(interface)


def _capsule(source: Any, stream: int | None) -> object:
    try:
        return source.__dlpack__(stream=stream, max_version=_DLPACK_VERSION, copy=False)
    except TypeError:  # A producer from before DLPack 1.0.
        return source.__dlpack__(stream=stream)


def tensor_capsule(tensor: Any) -> tuple[object, str | None]:
    """For a PyTorch with no C exchange API: a capsule, and the dtype that its bytes stand for."""
    torch = sys.modules["torch"]
    # Such releases have these types, but cannot export them.
    dtype = dtype_name(tensor.dtype)
    if dtype.startswith(("float8", "float4")):
        return torch.utils.dlpack.to_dlpack(tensor.detach().view(torch.uint8)), dtype
    return torch.utils.dlpack.to_dlpack(tensor.detach()), None


def torch_has_started() -> bool:
    # The module may be half imported.
    return bool(getattr(sys.modules["torch.cuda"], "is_initialized", bool)())


def torch_stream(device: int) -> int:
    return operator.index(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def cupy_array(producer: object) -> object:
    return importlib.import_module("cupy").from_dlpack(producer)


def _read_interface(interface: Any) -> tuple[object, ...]:
    try:
        pointer, readonly = interface["data"]
        typestr, sizes = interface["typestr"], shape(interface["shape"])
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"__cuda_array_interface__ is malformed: {error!r}") from error
    if interface.get("mask") is not None:
        raise InvalidArgumentError("a masked array cannot be shared; share its data and its mask")
    strides = interface.get("strides")
    strides = None if strides is None else shape(strides)
    return pointer or 0, bool(readonly), typestr, sizes, strides, interface.get("stream")


def indices(name: str, source: Any) -> memoryview:
    """The integers of an object that is no buffer: a list, a range or a tensor on the host."""
    if hasattr(source, "__array__"):
        return memoryview(source.__array__())
    try:
        return memoryview(array.array("q", source))
    except OverflowError as error:
        raise InvalidArgumentError(f"{name} has a number that needs over 63 bits") from error
    except TypeError as error:
        raise TypeError(f"{name} must be integers: {error}") from error


def items(source: Iterable[object]) -> list[object]:
    return [source] if isinstance(source, bytes) else list(source)


def shape(source: Any) -> list[int]:
    return [operator.index(size) for size in (source if isinstance(source, Iterable) else [source])]


def as_bytes(source: Any) -> bytes:
    return memoryview(source).tobytes()


def dtype_name(dtype: Any) -> str:
    """Of a string, a dtype of NumPy or PyTorch, or a scalar type such as `numpy.float32`."""
    if isinstance(dtype, type):
        return dtype.__name__.removesuffix("_")
    return str(dtype).removeprefix("torch.")


def device_number(device: Any) -> int | None:
    """Of an integer, `"cuda:1"`, or a library's device. `None` is the current one."""
    for attribute in ("device_id", "local_hardware_id", "id"):  # cuda.core, JAX, CuPy
        if hasattr(device, attribute):
            device = getattr(device, attribute)
            break
    with contextlib.suppress(TypeError):
        return operator.index(device)
    if named := re.fullmatch(r"cuda(?::([0-9]+))?", str(device)):
        return int(named[1]) if named[1] else None
    raise InvalidArgumentError(f'a device is a number or a name such as "cuda:0", not {device!r}')


def stream_number(stream: Any) -> int:
    """Of an integer, or a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return operator.index((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return operator.index(getattr(stream, attribute))
    if is_instance(stream, "torch", "Stream") and stream.device.type == "cuda":
        fields = {it: getattr(stream, it) for it in ("stream_id", "device_index", "device_type")}
        return operator.index(sys.modules["torch"].cuda.Stream(**fields).cuda_stream)
    if not hasattr(stream, "__index__"):
        raise TypeError(f"expected a CUDA stream or its handle, not {type(stream).__name__}")
    return operator.index(stream)


def setting_text(name: str, value: object) -> str:
    """A value as it would stand in the environment. A time may be a number of seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    is_time = name.lower().endswith(_TIME_SETTINGS)
    if is_time and isinstance(value, int | float) and 0 <= value < math.inf:
        return f"{round(value * 1_000_000)}us"
    return str(value)
