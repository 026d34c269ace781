"""Has `torch.multiprocessing` send CUDA tensors as shares.

    import cuda_ipc_cache.torch

    cuda_ipc_cache.torch.install()
    queue.put(model.state_dict())

All the tensors of one message travel in one share. The receiver needs this package, but not
`install`, unless it sends them on.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
import torch.multiprocessing  # Registers the reducers that `install` falls back on.

from . import _channels
from ._channels import Envelope, Pickled
from ._native import PickledCopy, Shared, share

__all__ = ["install"]

_plain_init: Any = ForkingPickler.__init__


def install() -> None:
    """From now on, queues, pipes, pools and the arguments of new processes carry this process's
    dense CUDA tensors and parameters as shares. All else goes as before. It may be repeated."""
    ForkingPickler.__init__ = _init  # type: ignore[method-assign]
    ForkingPickler.dump = _dump  # type: ignore[method-assign]
    ForkingPickler.dumps = classmethod(_dumps)  # type: ignore[method-assign, assignment]
    _channels.install()


def _is_dense_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and not tensor.is_nested and tensor.layout is torch.strided)


def _is_small_value(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(value.bit_length() < 64)
    if kind is str:
        return bool(len(value) < 4096 and value.isascii())
    return value is None or kind is float or kind is bool


def _is_simple(message: Any) -> bool:
    """Whether it has a tensor, and `share` alone gives what a pickler would: a tensor, or a short
    tuple, list or dict of tensors and small values."""
    kind = type(message)
    if kind is torch.Tensor:
        return _is_dense_on_gpu(message)
    if (kind is not tuple and kind is not list and kind is not dict) or len(message) > 16:
        return False
    has_tensor = False
    for item in message.values() if kind is dict else message:
        if type(item) is torch.Tensor and _is_dense_on_gpu(item):
            has_tensor = True
        elif not _is_small_value(item):
            return False
    return has_tensor and (kind is not dict or all(map(_is_small_value, message)))


def _pickled_call(function: str, *arguments: bytes) -> bytes:
    """The pickle of a call of a function of this module, made faster than by a pickler."""
    parts = [pickle.PROTO, b"\4", pickle.GLOBAL, f"{__name__}\n{function}\n".encode(), pickle.MARK]
    for data in arguments:
        parts += pickle.BINBYTES8, len(data).to_bytes(8, "little"), data
    parts += pickle.TUPLE, pickle.REDUCE, pickle.STOP
    return b"".join(parts)


class _Message:
    """Holds back what a pickler writes, since the share must come first and is known last."""

    __slots__ = (
        "chunks",
        "copies",
        "envelopes",
        "file",
        "has_memo",
        "reducers",
        "tensors",
        "write",
    )

    def __init__(self, file: Any, reducers: dict[type, Callable[[Any], object]]) -> None:
        self.file, self.reducers = file, reducers
        self.chunks: list[bytes] = []
        self.write = self.chunks.append
        self.tensors: list[torch.Tensor] = []
        self.envelopes: list[Envelope] = []
        self.copies: list[PickledCopy] = []
        # Whether a later dump may refer to an earlier one. A message with a share has its own
        # unpickler, which could not follow that.
        self.has_memo = False

    def add_tensor(self, tensor: torch.Tensor) -> object:
        if self.has_memo or not _is_dense_on_gpu(tensor):
            return self.reducers[type(tensor)](tensor)
        self.tensors.append(tensor)
        return _tensor, (len(self.tensors) - 1,)

    def add_envelope(self, envelope: Envelope) -> object:
        self.envelopes.append(envelope)
        return envelope.__reduce__()

    def add_copy(self, copy: PickledCopy) -> object:
        self.copies.append(copy)
        return copy.__reduce__()

    def finish(self) -> None:
        if self.tensors:
            for envelope in self.envelopes:
                if envelope.work is not None:
                    envelope.work.wait()
            _, (copy,) = share(self.tensors).__reduce__()
            self.copies.append(copy)
            self.file.write(_pickled_call("_load", copy.data, b"".join(self.chunks)))
        else:
            for chunk in self.chunks:
                self.file.write(chunk)
        if self.copies:
            for envelope in self.envelopes:
                if envelope.sent is not None:
                    envelope.sent.add(self.copies)
            if (child := get_spawning_popen()) is not None:
                _channels.sent_to(child, ends_when_collected=True).add(self.copies)


def _init(pickler: Any, file: Any, *args: Any, **options: Any) -> None:
    message = pickler._message = _Message(file, pickler._extra_reducers)
    _plain_init(pickler, message, *args, **options)
    reducers = pickler.dispatch_table
    reducers[torch.Tensor] = reducers[torch.nn.Parameter] = message.add_tensor
    reducers[Envelope], reducers[PickledCopy] = message.add_envelope, message.add_copy


def _dump(pickler: Any, value: object) -> None:
    message = getattr(pickler, "_message", None)
    if message is None:  # It was made before `install`.
        return pickle.Pickler.dump(pickler, value)
    message.copies = []
    try:
        pickle.Pickler.dump(pickler, value)
        message.finish()
        if message.tensors:
            pickler.clear_memo()
        else:
            message.has_memo = True
    except BaseException:
        for copy in message.copies:
            copy.cancel()
        raise
    finally:
        message.tensors.clear()
        message.envelopes.clear()
        message.chunks.clear()


def _dumps(pickler_class: Any, obj: object, protocol: int | None = None) -> memoryview:
    # For a few tensors, a pickler would cost more than their share does.
    if pickler_class is ForkingPickler and _is_simple(obj):
        _, (copy,) = share(obj).__reduce__()
        return _with_copies(_pickled_call("_open", copy.data), [copy])
    file = io.BytesIO()
    pickler = pickler_class(file, protocol)
    pickler.dump(obj)
    copies = pickler._message.copies
    return _with_copies(file.getbuffer(), copies) if copies else file.getbuffer()


def _with_copies(message: bytes | memoryview, copies: list[PickledCopy]) -> memoryview:
    pickled = Pickled(message)
    pickled.copies = copies
    return memoryview(pickled)


def _tensor(index: int) -> NoReturn:
    """Stands in a pickle for the tensor at `index` of its share."""
    raise pickle.UnpicklingError("this tensor has been parted from its share")


class _Unpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def _load(shared: bytes, rest: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(rest))
    unpickler.tensors = _open(shared)
    return unpickler.load()


def _open(shared: bytes) -> Any:
    return Shared(shared).open()
