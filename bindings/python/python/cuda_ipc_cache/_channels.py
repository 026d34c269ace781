"""Tells `install`'s pickler what only multiprocessing's queues, pools and pipes know.

Queues and pools pickle on threads of their own, so the work on the sending thread's side streams is
noted when it sends. And a message that can never arrive has its serialised copies cancelled.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.queues import JoinableQueue, Queue
from typing import Any

import torch

from ._errors import Error
from ._native import PickledCopy, SideWork

_POOL_CALLS = (
    "apply_async",
    "imap",
    "imap_unordered",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
)
_ATTRIBUTE = "_cuda_ipc_cache_copies"


class SentCopies:
    """The serialised copies that have been sent to one process or pool."""

    def __init__(self) -> None:
        self._copies: list[PickledCopy] = []
        self._prune_at = 0
        self._are_lost = False

    def add(self, copies: list[PickledCopy]) -> None:
        if len(self._copies) > self._prune_at:
            self._copies = [copy for copy in self._copies if copy.is_unopened()]
            self._prune_at = 2 * len(self._copies)
        self._copies += copies
        if self._are_lost:
            self.cancel()

    def cancel(self) -> None:
        """The receivers have ended, so no copy that is unopened will ever be opened."""
        self._are_lost = True
        for copy in self._copies:
            copy.cancel()

    def cancel_if_broken(self, future: Future[object]) -> None:
        if not future.cancelled() and isinstance(future.exception(), BrokenExecutor):
            self.cancel()


def sent_to(receiver: object, *, ends_when_collected: bool) -> SentCopies:
    copies: SentCopies | None = vars(receiver).get(_ATTRIBUTE)
    if copies is None:
        copies = vars(receiver).setdefault(_ATTRIBUTE, SentCopies())
        if ends_when_collected:
            weakref.finalize(receiver, copies.cancel).atexit = False
    return copies


class Envelope:
    """Carries a value, and what its sender knew, to the pickler. It pickles as the value."""

    __slots__ = ("sent", "value", "work")

    def __init__(self, value: object, work: SideWork | None, sent: SentCopies | None) -> None:
        self.value, self.work, self.sent = value, work, sent

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((self.value,), 0)


class Pickled(bytes):
    """A message, with the serialised copies in it."""

    copies: list[PickledCopy]


def _side_work() -> SideWork | None:
    try:
        return SideWork.now(torch.cuda.device_count()) if torch.cuda.is_initialized() else None
    except Error:
        # The message may have no tensor. If it has one, `share` raises this error again.
        return None


def _put(plain: Any, queue: object, /, obj: object, *args: object, **options: object) -> object:
    # An executor's own queue must see the task itself, to report that it does not pickle.
    work = None if type(queue).__name__ == "_SafeQueue" else _side_work()
    return plain(queue, obj if work is None else Envelope(obj, work, None), *args, **options)


def _run_in_pool(plain: Any, pool: Pool, /, func: object, *args: object, **options: object) -> Any:
    if not isinstance(pool, ThreadPool):
        func = Envelope(func, _side_work(), sent_to(pool, ends_when_collected=True))
    return plain(pool, func, *args, **options)


def _terminate(plain: Any, pool: Pool) -> None:
    plain(pool)
    sent_to(pool, ends_when_collected=True).cancel()


def _submit(plain: Any, pool: object, function: object, /, *args: object, **options: object) -> Any:
    sent = sent_to(pool, ends_when_collected=False)
    future = plain(pool, Envelope(function, _side_work(), sent), *args, **options)
    future.add_done_callback(sent.cancel_if_broken)
    return future


def _send(plain: Any, connection: object, /, buf: object, *args: object, **options: object) -> None:
    try:
        plain(connection, buf, *args, **options)
    except OSError:
        if isinstance(buf, memoryview) and isinstance(buf.obj, Pickled):
            for copy in buf.obj.copies:
                copy.cancel()
        raise


def _wrap(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(*args: object, **options: object) -> object:
        return wrapper(plain, *args, **options)

    setattr(owner, name, method)


@functools.cache
def install() -> None:
    for queue_class in (Queue, JoinableQueue):
        _wrap(queue_class, "put", _put)
    for name in _POOL_CALLS:
        _wrap(Pool, name, _run_in_pool)
    _wrap(Pool, "terminate", _terminate)
    _wrap(ProcessPoolExecutor, "submit", _submit)
    for name in ("send_bytes", "_send_bytes"):
        _wrap(Connection, name, _send)
