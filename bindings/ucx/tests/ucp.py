"""A worker of UCX's released wheel, in a process of a test."""

import ctypes
from ctypes import byref, c_int, c_int8, c_uint64, c_void_p

import driver
from memory import Memory

PATIENCE_MS = 30_000
NO_OPTIONS = (c_uint64 * 32)()


class Worker:
    def __init__(self, library, device):
        driver.use_device(device)
        self.library, self.device = ctypes.CDLL(library), device
        address, size = c_void_p(), c_uint64()
        self.check("start", byref(address), byref(size))
        self.own_address = ctypes.string_at(address, size.value)
        self.worker = c_void_p.in_dll(self.library, "worker")
        # UCX reads a list's arrays until its request is over.
        self.arrays = []

    def call(self, name, *arguments, result=c_uint64):
        function = getattr(self.library, name)
        function.restype = result
        return function(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))

    def text(self, status):
        return self.call("ucs_status_string", status, result=ctypes.c_char_p).decode()

    def check(self, name, *arguments):
        status = self.call(name, *arguments, result=c_int8)
        assert status == 0, f"{name}: {self.text(status)}"

    def address(self):
        return self.own_address

    def connect(self, address, handles_errors=True):
        endpoint = c_uint64()
        self.check("connect_to", address, int(handles_errors), byref(endpoint))
        return endpoint.value

    def allocate(self, kind, size):
        return Memory.allocate(kind, size, self.device).scramble()

    def read(self, memory):
        return memory.read()

    def write(self, memory, data):
        memory.write(data)

    def map(self, memory):
        """Its handle and its packed key."""
        handle, key, size = c_uint64(), c_void_p(), c_uint64()
        self.check("map", memory.ptr, memory.size, byref(handle), byref(key), byref(size))
        return handle.value, ctypes.string_at(key, size.value)

    def unmap(self, handle):
        self.check("unmap", handle)

    def unpack(self, endpoint, packed):
        key = c_uint64()
        self.check("ucp_ep_rkey_unpack", endpoint, packed, byref(key))
        return key.value

    def post(self, endpoint, *operations):
        """Each is "fence", "flush", or ("put" or "get", local memory, remote memory, key)."""
        requests = []
        for operation in operations:
            if operation == "fence":
                self.check("ucp_worker_fence", self.worker)
            elif operation == "flush":
                requests.append(self.call("ucp_ep_flush_nbx", endpoint, NO_OPTIONS))
            else:
                name, local, remote, key = operation
                arguments = endpoint, local.ptr, local.size, remote.ptr, key, NO_OPTIONS
                requests.append(self.call(f"ucp_{name}_nbx", *arguments))
        return requests

    def put_list(self, endpoint, handle, blocks):
        rows = [(local.ptr, local.size, handle, remote.ptr, key) for local, remote, key in blocks]
        columns = [(c_uint64 * len(rows))(*column) for column in zip(*rows, strict=True)]
        self.arrays.append(columns)
        return [self.call("put_list", endpoint, len(rows), *columns)]

    def send_tagged(self, endpoint, memory):
        return [self.call("ucp_tag_send_nbx", endpoint, memory.ptr, memory.size, 0, NO_OPTIONS)]

    def receive_tagged(self, memory):
        arguments = self.worker, memory.ptr, memory.size, 0, 0, NO_OPTIONS
        return [self.call("ucp_tag_recv_nbx", *arguments)]

    def wait(self, requests, timeout_ms=PATIENCE_MS):
        """UCX's text for the status of each."""
        return [self.text(self.call("await", it, timeout_ms, result=c_int8)) for it in requests]

    def progress(self):
        while self.call("ucp_worker_progress", self.worker, result=c_int):
            pass

    def peer_failures(self):
        self.progress()
        return c_int.in_dll(self.library, "peer_failures").value

    def finish(self, endpoint, keys=()):
        """UCX then warns of any request that was never completed and freed."""
        for key in keys:
            self.call("ucp_rkey_destroy", key)
        self.wait([self.call("ucp_ep_close_nb", endpoint, 1)])
        self.call("finish")
