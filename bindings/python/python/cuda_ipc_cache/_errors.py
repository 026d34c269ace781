"""One exception class for each cause that a program may act on."""

import builtins
from collections.abc import Sequence

from ._records import Peer


class Error(Exception):
    """The base of them all. The message names the cause and, where there is one, the cure."""

    peer: str | None = None
    """The id of the process that it concerns."""


class NoDriverError(Error):
    """The driver library is missing or too old."""


class NoDeviceError(Error):
    """The driver finds no GPU."""


class DriverError(Error):
    """A driver call failed for a reason that has no class of its own."""

    code: int
    """The `CUresult`."""


class OutOfMemoryError(DriverError):
    """The GPU has no memory left, even with every idle mapping closed."""


class ShutDownError(Error):
    """The library or the driver has shut down."""


class ForkedError(Error):
    """This process was forked from one that had started CUDA."""


class InvalidSettingError(Error, ValueError):
    """A setting is malformed, or came too late."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong, or its object has been closed."""


class InvalidIndexError(InvalidArgumentError, IndexError):
    """The indices of `key[...]` do not fit the key's shape."""


class OutOfRangeError(Error, ValueError):
    """A range does not fit in its allocation or key."""


class InvalidBlockError(Error, ValueError):
    """A block of a transfer is wrong, and nothing has been copied."""

    index: int
    """Which block."""


class NotShareableError(Error):
    """CUDA cannot share this memory."""


class UnsupportedError(Error):
    """This GPU, driver or container set-up lacks what the call needs."""


class InvalidKeyError(Error, ValueError):
    """The bytes are not a key or address that this build can read."""


class RevokedError(Error):
    """The exporter took the memory back, or closed the mailbox."""


class PeerGoneError(Error):
    """The peer has exited."""


class UnreachableError(Error):
    """The peer is on another node or in another network namespace."""


class DeniedError(Error):
    """The peer does not accept this user or this key."""


class PeerFailedError(Error):
    """The peer met an error while it served the request."""


class NoPeerAccessError(Error):
    """The two GPUs cannot reach each other."""


class StaleOverlapError(Error):
    """A lease on freed memory stands in the way of the new mapping."""


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline passed. The call may be repeated."""

    holders: Sequence[Peer] = ()
    """After a revocation, the importers that have not let go."""
    positions: Sequence[int] = ()
    """After a call like `revoke_all`, where the registrations that they hold stand in its list."""


class UnverifiedError(Error):
    """A portable key was given out, so `revoke` cannot know that its importers have let go."""


class HungError(Error):
    """The watchdog found this process or the peer stuck."""


class BusyError(Error):
    """Try again later: a transfer is in flight, a mailbox is full, or a storage is in use."""


class LimitError(Error, ValueError):
    """A documented limit was passed."""


class OsError(Error, OSError):
    """A system call failed, with `errno`."""


class SuspendedError(Error):
    """The key, or local memory, has no pages for now. Try again after waking."""


class ReadOnlyError(InvalidArgumentError):
    """A write through a read-only key."""
