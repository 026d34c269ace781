"""Reads a peer's GPU memory through CUDA_IPC where that reaches it, and otherwise through UCX.

Given several back ends and no choice, NIXL takes any one of them and never tries another. So the
caller chooses, once for each peer. Run it with both plugins in NIXL_PLUGIN_DIR.
"""

import ctypes
import multiprocessing
from multiprocessing.connection import Connection

from nixl_cu12 import nixl_agent, nixl_agent_config
from nixl_cu12._bindings import nixlNotSupportedError

Range = tuple[int, int, int]  # address, length, device
MESSAGE = b"hello from the other process"


def backend_for(agent: nixl_agent, peer: str, local: Range, remote: Range) -> str:
    """Prepares a transfer, which checks the node, the GPUs and the memory, and copies nothing."""
    ours, theirs = (agent.get_xfer_descs([side], "VRAM") for side in (local, remote))
    try:
        probe = agent.initialize_xfer("READ", ours, theirs, peer, backends=["CUDA_IPC"])
    except nixlNotSupportedError:
        return "UCX"
    agent.release_xfer_handle(probe)
    return "CUDA_IPC"


def cuda(name: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {code}")


def start(name: str) -> tuple[nixl_agent, Range]:
    context, ptr = ctypes.c_void_p(), ctypes.c_uint64()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxSetCurrent", context)
    cuda("cuMemAlloc_v2", ctypes.byref(ptr), ctypes.c_size_t(len(MESSAGE)))
    # UCX comes first, since `send_notif` takes the first back end and UCX reaches every peer.
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX", "CUDA_IPC"]))
    memory = (ptr.value, len(MESSAGE), 0)
    agent.register_memory([(*memory, "")], "VRAM")
    return agent, memory


def export(importer: Connection) -> None:
    agent, memory = start("exporter")
    cuda("cuMemcpyHtoD_v2", ctypes.c_uint64(memory[0]), MESSAGE, ctypes.c_size_t(len(MESSAGE)))
    cuda("cuCtxSynchronize")
    importer.send((agent.get_agent_metadata(), memory))
    importer.recv()


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    exporter, other_end = spawn.Pipe()
    process = spawn.Process(target=export, args=(other_end,), daemon=True)
    process.start()
    other_end.close()
    agent, local = start("importer")
    metadata, remote = exporter.recv()
    peer = agent.add_remote_agent(metadata)

    backend = backend_for(agent, peer, local, remote)
    ours, theirs = (agent.get_xfer_descs([side], "VRAM") for side in (local, remote))
    request = agent.initialize_xfer("READ", ours, theirs, peer, backends=[backend])
    state = agent.transfer(request)
    while state == "PROC":
        state = agent.check_xfer_state(request)
    agent.release_xfer_handle(request)

    text = ctypes.create_string_buffer(len(MESSAGE))
    cuda("cuMemcpyDtoH_v2", text, ctypes.c_uint64(local[0]), ctypes.c_size_t(len(MESSAGE)))
    print(f"{backend}: {text.raw.decode()}")
    agent.remove_remote_agent(peer)
    exporter.send("done")
    process.join()


if __name__ == "__main__":
    main()
