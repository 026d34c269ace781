"""Times each call of the module on PyTorch's tensors, for ever more of them. Build for release.

It uses the driver that PyTorch finds. With no GPU, run it under `cuda-ipc-cache simulate`: no bytes
move, so the figures are the host's share of the work, and say nothing of a GPU.
"""

import argparse
import gc
import multiprocessing
import pickle
import statistics
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

import cuda_ipc_cache as cic
import cuda_ipc_cache.torch
import driver
from heading import print_heading

SECONDS_A_FIGURE = 0.15
REGISTERED = "all = [cic.register(it) for it in tensors]"
MAPPED = "all = [cic.map(it) for it in keys]"
SIDE_STREAM = "with torch.cuda.stream(side):"
PAGES = "local_pages=[0, 2], remote_pages=[3, 1]"

# A name, what is timed, and what comes before each sample. `state` is a dict of `tensors`. `keys`
# are those of the peer's like tensors, `named` is a dict of them, and `data` is a share of them.
CALLS = [
    ("share of a dict", "kept = cic.share(state)", ""),
    ("share and drop, each", "for it in tensors: cic.share(it)", ""),
    ("Shared.to_bytes", "shared.to_bytes()", "shared = cic.share(state)"),
    ("Shared.from_bytes", "kept = cic.Shared.from_bytes(data)", ""),
    ("Shared.open", "kept = shared.open()", "shared = cic.Shared(data)"),
    ("Shared.keys", "kept = shared.keys", "shared = cic.Shared(data)"),
    ("drop of what was opened", "del kept", "kept = cic.Shared(data).open()"),
    ("install: pickle a dict", "dumps(state)", ""),
    ("install: pickle each", "for it in tensors: dumps(it)", ""),
    ("install: unpickle a dict", "kept = pickle.loads(pickled)", ""),
    ("register", REGISTERED, ""),
    ("register and close", "for it in tensors: cic.register(it).close()", ""),
    ("revoke_all", "cic.revoke_all(all)", REGISTERED),
    ("suspend_all and resume_all", "cic.suspend_all(all); cic.resume_all(all)", REGISTERED),
    ("key_for", "for it in all: cic.key_for(it, 8)", "all = [it.data_ptr() for it in tensors]"),
    ("key[:, 8:]", "for it in keys: it[:, 8:]", ""),
    ("key.permute", "for it in keys: it.permute(1, 0)", ""),
    ("key.view", "for it in keys: it.view(torch.int32)", ""),
    ("key.slice", "for it in keys: it.slice(0, 8)", ""),
    ("keys: pickle and unpickle", "pickle.loads(pickle.dumps(keys))", ""),
    ("prefetch, of cached keys", "cic.prefetch(keys)", ""),
    ("WorkingSet: add and remove", "it = cic.WorkingSet(); it.add(keys); it.remove(keys)", ""),
    ("map and drop", "for it in keys: cic.map(it)", ""),
    ("try_map and drop", "for it in keys: cic.try_map(it)", ""),
    ("Mapping.to_torch", "kept = [it.to_torch() for it in all]", MAPPED),
    ("torch.from_dlpack", "kept = [torch.from_dlpack(it) for it in all]", MAPPED),
    ("map, to_torch and drop", "for it in keys: cic.map(it).to_torch()", ""),
    ("Mapping.read", "for it in all: it.read(0, 8)", MAPPED),
    ("read of a dict", "cic.read(named, state)", ""),
    ("write of a dict", "cic.write(named, state)", ""),
    ("read, each", "for key, it in zip(keys, tensors): cic.read(key, it)", ""),
    ("Transfer of a dict", "kept = cic.Transfer('read', named, state)", ""),
    ("post and wait, each", "for _ in keys: one.post().wait()", ""),
    ("the same on a side stream", f"{SIDE_STREAM}\n for _ in keys: one.post().wait()", ""),
    ("LocalPages", "kept = cic.LocalPages(tensors, axis=0)", ""),
    (
        "Transfer.pages",
        f"cic.Transfer.pages('read', keys, local, {PAGES}).post().wait()",
        "local = cic.LocalPages(tensors, axis=0)",
    ),
    ("IpcEvent.record", "for _ in keys: event.record()", ""),
]


def new_state(count: int) -> dict[str, Any]:
    return {f"layers.{n}.weight": torch.empty(32, 32, device="cuda") for n in range(count)}


def export(pipe: Connection) -> None:
    cuda_ipc_cache.torch.install()
    while count := pipe.recv():
        state = new_state(count)
        registrations = [cic.register(tensor) for tensor in state.values()]
        shared, pickled = cic.share(state), bytes(ForkingPickler.dumps(state))
        pipe.send(([it.key for it in registrations], shared.to_bytes(), pickled))


def new_scope(pipe: Connection, count: int) -> dict[str, Any]:
    pipe.send(count)
    state, (keys, data, pickled) = new_state(count), pipe.recv()
    tensors = list(state.values())
    cic.prefetch(keys)
    return globals() | {
        "state": state,
        "tensors": tensors,
        "keys": keys,
        "named": dict(zip(state, keys, strict=True)),
        "data": data,
        "pickled": pickled,
        "keeps_the_pickled_share": pickle.loads(pickled),
        "dumps": ForkingPickler.dumps,
        "one": cic.Transfer("read", keys[0], tensors[0]),
        "side": torch.cuda.Stream(),
        "event": cic.IpcEvent(),
    }


def microseconds(statement: str, setup: str, scope: dict[str, Any]) -> float:
    """The calling thread's CPU time, in the median sample."""
    timed, prepare = (compile(it, "<benchmark>", "exec") for it in (statement, setup))
    samples: list[float] = []
    end = time.monotonic() + SECONDS_A_FIGURE
    while len(samples) < 3 or time.monotonic() < end:
        own = scope.copy()
        exec(prepare, own)
        start = time.thread_time()
        exec(timed, own)
        samples.append(1e6 * (time.thread_time() - start))
        own.clear()
        if cic.cancel_unopened() or cic.stats().shares.live:
            cic.reclaim()
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="add 100,000 tensors")
    parser.add_argument("--only", default="", help="the calls whose names have this text")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    spawn.Process(target=export, args=(theirs,), daemon=True).start()
    theirs.close()
    cuda_ipc_cache.torch.install()
    if driver.is_simulated():
        driver.control("no_bytes")
    counts = [100, 1_000, 10_000] + [100_000] * options.large
    calls = [call for call in CALLS if options.only in call[0]]
    rows: dict[str, str] = {name: f"{name:<30}" for name, *_ in calls}
    for count in counts:
        scope = new_scope(pipe, count)
        gc.freeze()
        for name, statement, setup in calls:
            rows[name] += f"{microseconds(statement, setup, scope) / count:10.2f}"
        scope.clear()
    print_heading()
    print("microseconds of the calling thread's CPU time for each tensor\n")
    print(f"{'tensors':<30}{''.join(f'{count:10,}' for count in counts)}", *rows.values(), sep="\n")
    pipe.send(0)


if __name__ == "__main__":
    main()
