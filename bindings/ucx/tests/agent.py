"""An agent of NIXL's unmodified Python API, in a process of a test."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import driver
from memory import Memory

PLUGIN = Path(__file__).resolve().parents[2] / "nixl"
sys.path.append(str(PLUGIN / "examples"))
# PYTHONPATH may name the CUDA 13 build.
package = import_module("nixl_cu13" if find_spec("nixl_cu13") else "nixl_cu12")
CLONE_NEWNET = 0x40000000


class Request:
    def __init__(self, agent, handle):
        self.agent, self.handle = agent, handle

    def post(self, note=b""):
        return self.agent.transfer(self.handle, note)

    def state(self):
        return self.agent.check_xfer_state(self.handle)

    def wait(self):
        while (state := self.state()) == "PROC":
            time.sleep(0.001)
        assert state == "DONE"

    def release(self):
        self.agent.release_xfer_handle(self.handle)


class Agent:
    def __init__(self, name, backends, config):
        self.nixl = package.nixl_agent(name, package.nixl_agent_config(backends=backends, **config))

    def add_backend(self, name):
        self.nixl.create_backend(name)

    def add_backend_out_of_reach(self):
        """Listens in a network namespace of its own, as if in another container. UCX does not."""

        def add():
            if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
                raise driver.Lacking("it needs the right to make a network namespace")
            self.nixl.create_backend("CUDA_IPC")

        with ThreadPoolExecutor(1) as thread:
            thread.submit(add).result()

    def share(self, kind="legacy", size=1 << 20, device=0, backends=()):
        memory = Memory.allocate(kind, size, device).scramble()
        self.register(memory, backends=backends)
        return memory

    def share_host(self, data):
        self.host = ctypes.create_string_buffer(data, len(data))
        memory = Memory(ctypes.addressof(self.host), len(data), 0)
        self.register(memory, "DRAM")
        return memory

    def read_host(self, memory):
        return ctypes.string_at(memory.ptr, memory.size)

    def register(self, memory, segment="VRAM", backends=()):
        self.nixl.register_memory([(*memory, "")], segment, list(backends))

    def deregister(self, *memories):
        self.nixl.deregister_memory(self.nixl.get_reg_descs([(*m, "") for m in memories], "VRAM"))

    def read(self, memory):
        return memory.read()

    def write(self, memory, data):
        memory.write(data)

    def metadata(self):
        return self.nixl.get_agent_metadata()

    def partial_metadata(self, memory):
        descriptors = self.nixl.get_reg_descs([(*memory, "")], "VRAM")
        return self.nixl.get_partial_agent_metadata(descriptors, inc_conn_info=False)

    def load(self, metadata):
        self.nixl.add_remote_agent(metadata)

    def connect(self, peer):
        self.nixl.make_connection(peer)

    def knows(self, peer):
        return self.nixl.check_remote_metadata(peer)

    def remove(self, peer):
        self.nixl.remove_remote_agent(peer)

    def backend_for(self, peer, local, remote):
        from choose_backend import backend_for

        return backend_for(self.nixl, peer, tuple(local), tuple(remote))

    def descriptors(self, memories, segment="VRAM"):
        return self.nixl.get_xfer_descs([tuple(memory) for memory in memories], segment)

    def prepare(self, operation, local, peer, remote, note=b"", backends=(), segment="VRAM"):
        lists = self.descriptors(local, segment), self.descriptors(remote, segment)
        handle = self.nixl.initialize_xfer(operation, *lists, peer, note, list(backends))
        return Request(self.nixl, handle)

    def prepare_by_index(self, operation, local, ours, peer, remote, theirs, note):
        local = self.nixl.prep_xfer_dlist("NIXL_INIT_AGENT", self.descriptors(local))
        remote = self.nixl.prep_xfer_dlist(peer, self.descriptors(remote))
        handle = self.nixl.make_prepped_xfer(operation, local, ours, remote, theirs, note)
        return Request(self.nixl, handle)

    def move(self, *arguments, **options):
        request = self.prepare(*arguments, **options)
        request.post()
        request.wait()
        request.release()

    def notify(self, peer, *messages):
        for message in messages:
            self.nixl.send_notif(peer, message)

    def notes(self):
        return self.nixl.get_new_notifs()

    def timer(self, *arguments):
        from timing import Timer

        return Timer(self.nixl, *arguments)

    def destroy(self):
        del self.nixl
