"""Wraps the calls by which PyTorch and CuPy begin a graph capture, so that the core hears of it.

Each `watch_` function returns False if its library is still being imported.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

# A stream's handle and device, and whether it is never destroyed.
_Stream = tuple[int, int, bool]
_BeginCapture = Callable[[Callable[[], object], int, int, bool], object]


def _wrap(
    owner: type, name: str, stream_of: Callable[[Any], _Stream], begin_capture: _BeginCapture
) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def begin(self: object, /, *args: object, **options: object) -> object:
        return begin_capture(lambda: plain(self, *args, **options), *stream_of(self))

    setattr(owner, name, begin)


def _torch_stream(stream: Any) -> _Stream:
    is_external = stream.stream_id == stream.cuda_stream
    return stream.cuda_stream, stream.device_index, not is_external


def watch_torch(begin_capture: _BeginCapture) -> bool:
    torch: Any = sys.modules.get("torch")
    if not hasattr(getattr(torch, "cuda", None), "graph"):
        return False

    def current(_graph: object) -> _Stream:
        return _torch_stream(torch.cuda.current_stream())

    _wrap(torch.cuda.CUDAGraph, "capture_begin", current, begin_capture)
    if graph_class := getattr(getattr(torch, "accelerator", None), "Graph", None):
        _wrap(graph_class, "capture_begin", current, begin_capture)
    # Another thread may be capturing already.
    if (stream := torch.cuda.graph.default_capture_stream) is not None:
        begin_capture(lambda: None, *_torch_stream(stream))
    return True


def watch_cupy(begin_capture: _BeginCapture) -> bool:
    cuda: Any = sys.modules.get("cupy.cuda")
    if not hasattr(cuda, "Stream"):
        return False

    def itself(stream: Any) -> _Stream:
        device = stream.device_id if stream.device_id >= 0 else cuda.runtime.getDevice()
        return stream.ptr, device, False

    for stream_class in filter(None, [cuda.Stream, getattr(cuda, "ExternalStream", None)]):
        _wrap(stream_class, "begin_capture", itself, begin_capture)
    return True
