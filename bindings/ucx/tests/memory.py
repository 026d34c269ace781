import os
from typing import NamedTuple

import driver


class Memory(NamedTuple):
    """A range of some process's memory, in the order of a NIXL descriptor."""

    ptr: int
    size: int
    device: int

    @classmethod
    def allocate(cls, kind, size, device=0):
        driver.use_device(device)
        return cls(driver.allocate(size, kind), size, device)

    def part(self, offset, size):
        return Memory(self.ptr + offset, size, self.device)

    def pages(self, size):
        return [self.part(offset, size) for offset in range(0, self.size, size)]

    def read(self):
        driver.use_device(self.device)
        return driver.download(self.ptr, self.size)

    def write(self, data):
        driver.use_device(self.device)
        driver.upload(self.ptr, data)

    def scramble(self):
        self.write(os.urandom(self.size))
        return self
