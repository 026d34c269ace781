"""Times the Python interface against an exporter in another process. Build the wheel for release.

`CIC_TEST_DRIVER=real` uses the real driver. Otherwise it uses the simulator that
`CIC_TEST_SIMULATOR` names, by default the one from `cargo build --release -p cuda-ipc-cache-sim`,
which then moves no bytes: the figures are the host's share of the work, and say nothing of a GPU.
"""

import multiprocessing
import os
import pickle
import statistics
import tempfile
import timeit
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import cuda_ipc_cache as cic
import driver

BLOCK = 256
COUNTS = (1, 1024, 100_000, 1_000_000)
SIZE = 2 * BLOCK * max(COUNTS)
LAYERS = 32
SAMPLES = 31
SAMPLE_SECONDS = 0.004


class DLPackArray:
    """The cheapest producer that another library could be."""

    def __init__(self, buffer: cic.SharedBuffer) -> None:
        self.__dlpack__ = buffer.__dlpack__
        self.__dlpack_device__ = buffer.__dlpack_device__


def show(name: str, statement: str, scope: dict[str, Any], blocks: int = 1) -> None:
    timer = timeit.Timer(statement, globals=globals() | scope)
    timer.timeit(1)
    number = max(1, int(SAMPLE_SECONDS * 3 / timer.timeit(3)))
    samples = [1e9 * time / number for time in timer.repeat(SAMPLES, number)]
    median = statistics.median(samples)
    each = f"{median / blocks:10.1f}" if blocks > 1 else ""
    print(f"{name:<52}{median:14,.0f}{min(samples):14,.0f}{each}")


def time_keys(key: cic.RemoteKey, local: cic.SharedBuffer) -> None:
    key = key.view("bfloat16", (4, 32, 128))
    scope = {"key": key, "data": bytes(key), "pickled": pickle.dumps(key)}
    scope |= {"array": DLPackArray(local), "ptr": local.ptr}
    for name, statement in [
        ("hit: map and drop", "cic.map(key, 0)"),
        ("hit: map and release", "cic.map(key, 0).release()"),
        ("hit: map and release, current device", "cic.map(key).release()"),
        ("hit: with block that takes the pointer", "with cic.map(key, 0) as it: it.ptr"),
        ("hit: map, DLPack capsule, drop", "cic.map(key, 0).__dlpack__(max_version=(1, 1))"),
        ("key: to bytes", "key.to_bytes()"),
        ("key: from bytes", "cic.RemoteKey.from_bytes(data)"),
        ("key: pickle", "pickle.dumps(key)"),
        ("key: unpickle", "pickle.loads(pickled)"),
        ("key_for: pointer", "cic.key_for(ptr, 4096)"),
        ("share and drop: DLPack, idle stream", "cic.share(array)"),
        ("register and close: DLPack, idle stream", "cic.register(array).close()"),
    ]:
        show(name, statement, scope)


def time_transfers(key: cic.RemoteKey, local: cic.SharedBuffer) -> None:
    """Each is prepared, posted and completed. The blocks are in random order, so none merge."""
    random = np.random.default_rng(0)
    listed = "local_offsets=ours, remote_offsets=theirs, lengths=BLOCK, stream=cic.NO_STREAM"
    listed = f"cic.Transfer('read', key, local, {listed})"
    for count in COUNTS:
        ours, theirs = (BLOCK * 2 * random.permutation(count) for _ in range(2))
        scope: dict[str, Any] = {"key": key, "local": local, "ours": ours, "theirs": theirs}
        show(f"transfer: {count:,} x int64", f"{listed}.post().wait()", scope, count)
        narrow = scope | {"ours": ours.astype(np.int32), "theirs": theirs.astype(np.int32)}
        show(f"transfer: {count:,} x int32", f"{listed}.post().wait()", narrow, count)
        again = {"transfer": eval(listed, globals() | scope)}
        show(f"transfer: {count:,}, posted again", "transfer.post().wait()", again, count)

    size, count = SIZE // LAYERS, 100_000 // LAYERS
    scope = {
        "keys": [key.slice(layer * size, size) for layer in range(LAYERS)],
        "layers": [(local.ptr + layer * size, size) for layer in range(LAYERS)],
        "pages": 2 * random.permutation(count),
    }
    paged = "local_pages=pages, remote_pages=pages, page_size=BLOCK, stream=cic.NO_STREAM"
    paged = f"cic.Transfer.pages('read', keys, layers, {paged}).post().wait()"
    show(f"transfer: {count:,} pages in {LAYERS} layers", paged, scope, count * LAYERS)


def poll(mailbox: cic.Mailbox) -> bytes:
    while (note := mailbox.receive(0)) is None:
        pass
    return note.data


def time_notifications(connection: Connection) -> None:
    with cic.Mailbox() as mailbox:
        connection.send(mailbox.address)
        notifier = cic.Notifier(connection.recv())
        scope = {"notifier": notifier, "mailbox": mailbox, "data": b"request 1234 is done"}
        name = "notification there and back"
        show(f"{name}: both poll", "notifier.send(data); poll(mailbox)", scope)
        show(f"{name}: receive()", "notifier.send(data); mailbox.receive()", scope)
        notifier.send(b"")


def echo(connection: Connection, notifier: cic.Notifier) -> None:
    with cic.Mailbox() as mailbox:
        connection.send(mailbox.address)
        while data := poll(mailbox):
            notifier.send(data)


def export(connection: Connection) -> None:
    with cic.SharedBuffer(SIZE) as buffer:
        connection.send(buffer.key)
        while address := connection.recv():
            echo(connection, cic.Notifier(address))


def use_simulator(machine: str) -> None:
    built = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "release/libcuda_ipc_cache_sim.so")
    library = Path(os.environ.get("CIC_TEST_SIMULATOR", built)).resolve()
    if not library.exists():
        raise SystemExit(f"there is no {library}\n\n{__doc__}")
    os.environ["CUDA_IPC_CACHE_DRIVER"] = str(library)
    os.environ["CUDA_SIM_MACHINE"] = machine
    driver.control("no_bytes")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="cuda-sim-") as machine:
        if not driver.IS_REAL:
            use_simulator(machine)
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        exporter = spawn.Process(target=export, args=(theirs,), daemon=True)
        exporter.start()
        theirs.close()
        key, info = ours.recv(), cic.driver_info()
        label = (
            f"real, {info.devices[0].name}" if driver.IS_REAL else "SIMULATED, with no bytes moved"
        )
        print(f"driver {info.version}: {label}; blocks of {BLOCK} bytes; {SAMPLES} samples\n")
        print(f"{'':<52}{'median, ns':>14}{'least, ns':>14}{'a block':>10}")
        with cic.SharedBuffer(SIZE) as local:
            time_keys(key, local)
            time_transfers(key, local)
        time_notifications(ours)
        ours.send(None)
        exporter.join()


if __name__ == "__main__":
    main()
