"""VMM memory whose pages a test swaps, as an engine's allocator does."""

from ctypes import c_int

import numpy as np

import driver
from arrays import InterfaceArray

CHUNK, READ, READ_WRITE = driver.CHUNK, driver.READ, driver.READ_WRITE


class Pages(InterfaceArray):
    """A range of chunks as bytes. The first `backed` have pages, which are filled with ones."""

    def __init__(self, chunks=1, backed=None, readonly=False):
        self.size, self.stream, self.readonly = chunks * CHUNK, None, readonly
        self.base = self.first = driver.reserve(self.size)
        self.expected = np.empty(self.size, np.uint8)
        for chunk in range(backed or chunks):
            self.back(1, chunk)

    def back(self, byte, chunk=0):
        ptr = self.base + chunk * CHUNK
        driver.map_chunk(ptr)
        driver.call("cuMemsetD8_v2", ptr, byte, CHUNK)
        driver.call("cuStreamSynchronize", 0)

    def drop(self, chunk=0):
        driver.call("cuMemUnmap", self.base + chunk * CHUNK, CHUNK)

    def swap(self, byte, chunk=0):
        self.drop(chunk)
        self.back(byte, chunk)

    def byte(self, offset=0):
        return byte_at(self.base + offset)


def byte_at(ptr):
    return driver.download(ptr, 1)[0]


def access(ptr):
    """What the driver lets this process's device 0 do there."""
    return driver.get("cuMemGetAccess", (c_int * 2)(driver.ON_DEVICE, 0), ptr)
