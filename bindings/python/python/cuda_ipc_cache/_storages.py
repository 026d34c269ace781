"""The means to stop a PyTorch storage from being resized or moved, which would free its memory."""

import ctypes
import sys
from typing import NoReturn

from ._errors import BusyError

_SIZE = 4099  # Like no other field of a storage.
_SEARCHED_WORDS = 9  # Every release's `StorageImpl` is longer.


def refuse_resize(size: int) -> NoReturn:
    """Stands in for `resize_` on a PyTorch storage that a share, registration or transfer keeps."""
    raise BusyError(
        f"resize_({size}) would free memory that a share, registration or transfer still uses; "
        "first let the share end and reclaim(), revoke() the registration, or wait for the "
        "transfer and close() it"
    )


def refuse_move() -> NoReturn:
    """Stands in for the move to shared memory, on a pinned storage that a transfer keeps."""
    raise BusyError(
        "to move this tensor to shared memory would free the pinned memory that a transfer still "
        "uses; send a clone(), or first wait for the transfer and close() it"
    )


def resizable_offset() -> int | None:
    """Where `c10::StorageImpl` has its flag `resizable_`, which PyTorch tests before each resize.

    Python has no setter for it. It closely follows the size, so it is looked for there in a scratch
    storage, and `resizable()` must confirm the find.
    """
    storage = sys.modules["torch"].UntypedStorage(_SIZE, device="cpu")
    words = list((ctypes.c_int64 * _SEARCHED_WORDS).from_address(storage._cdata))
    if _SIZE not in words[:-1] or not storage.resizable():
        return None
    start = 8 * (words.index(_SIZE) + 1)
    for offset in range(start, start + 8):
        flag = ctypes.c_uint8.from_address(storage._cdata + offset)
        if flag.value == 1:
            flag.value = 0
            is_found = not storage.resizable()
            flag.value = 1
            if is_found:
                return offset
    return None
