"""One process of a test. It makes the objects and calls that the test asks for."""

import ctypes
import os
import sys
from multiprocessing.connection import Connection

import driver
from memory import Memory
from ucp import Worker


class Node:
    def agent(self, name, backends=("CUDA_IPC",), **config):
        from agent import Agent

        if "UCX" in backends:
            driver.use_device(0)
        return Agent(name, list(backends), config)

    def worker(self, library, device=0):
        return Worker(library, device)

    def allocate(self, kind, size=1 << 20):
        return Memory.allocate(kind, size)

    def free(self, memory):
        driver.free(memory.ptr)

    def control(self, text, process=None):
        driver.control(text, process)

    def count(self, what, process=None):
        return driver.read(what, process)

    def entries(self):
        """How many entries libcic's cache holds, on either driver."""
        counts = (ctypes.c_uint64 * 10)()
        assert ctypes.CDLL("libcic.so.0", os.RTLD_NOLOAD).cic_stats(counts) == 0
        return counts[0]

    def register(self, memory):
        """The key of a registration with libcic, which is never freed."""
        libcic, size = ctypes.CDLL("libcic.so.0", os.RTLD_NOLOAD), ctypes.c_size_t
        made, key, used = ctypes.c_void_p(), ctypes.create_string_buffer(255), size()
        assert libcic.cic_register(size(memory.ptr), size(memory.size), ctypes.byref(made)) == 0
        assert libcic.cic_registration_pack(made, key, size(255), ctypes.byref(used)) == 0
        return key.raw[: used.value]

    def evaluate(self, statements, expression="None", **values):
        """Its variables last from one call to the next."""
        vars(self).update(values)
        exec(statements, vars(self))
        return eval(expression, vars(self))

    def exit(self, status, finalize=True):
        (sys.exit if finalize else ctypes.CDLL(None).exit)(status)


def serve(test, objects):
    while True:
        number, method, arguments, options = test.recv()
        try:
            result = getattr(objects[number], method)(*arguments, **options)
        except driver.Lacking as lack:
            test.send(("skip", str(lack)))
        except Exception as error:
            test.send(("error", f"{type(error).__name__}: {error}"))
        else:
            if type(result).__module__ in ["agent", "timing", "ucp"]:
                objects.append(result)
                test.send(("object", len(objects) - 1))
            else:
                test.send(("value", result))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), [Node()])
