"""Times resharding a state dict and pulling KV pages, with PyTorch. Build the wheel for release.

It prints the host's time for each job, beside NIXL's UCX back end if `nixl-cu12` is installed. On a
GPU it then checks the bytes, and times the copies beside PyTorch's, the driver's batch call and one
contiguous copy. With no GPU, run it under `cuda-ipc-cache simulate`.
"""

import functools
import gc
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

import cuda_ipc_cache as cic
import driver
from heading import print_heading

IS_SIMULATED = driver.is_simulated()
LAYERS, PAGES, TOKENS, HEADS, DIM = 32, 640, 16, 8, 128
# UCX gets no transport that opens a network socket, and NIXL no telemetry.
CONFINED = {
    "UCX_TLS": "self,sm,cuda_ipc,cuda_copy",
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_VFS_ENABLE": "n",
    "UCX_MEMTYPE_CACHE": "n",
    "NIXL_CONFIG_FILE": os.devnull,
    "NIXL_TELEMETRY_ENABLE": "n",
    "NIXL_LOG_LEVEL": "ERROR",
}

Tensors = list[Any]
Call = Callable[[], object]


def empty(shapes: Sequence[Sequence[int]]) -> Tensors:
    return [torch.empty(shape, dtype=torch.int16, device="cuda") for shape in shapes]


def nixl_agent(name: str, tensors: Tensors) -> Any:
    nixl = importlib.import_module("nixl_cu12")
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=["UCX"]))
    agent.register_memory(tensors)
    return agent


def export(pipe: Connection) -> None:
    """Answers a list of shapes with the keys of new tensors, and `None` with NIXL's metadata."""
    while (shapes := pipe.recv()) != []:
        if shapes is not None:
            tensors = [it if IS_SIMULATED else it.random_() for it in empty(shapes)]
            registrations = [cic.register(tensor) for tensor in tensors]
            pipe.send([registration.key for registration in registrations])
        else:
            agent = nixl_agent("exporter", tensors)
            pipe.send(agent.get_agent_metadata())


def ask(pipe: Connection, shapes: Sequence[Sequence[int]] | None) -> Any:
    pipe.send(shapes)
    return pipe.recv()


def microseconds(
    call: Callable[[], Any],
    then: Callable[[Any], object] = id,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The median time of `call`, after one run to warm up. `then` gets its result, untimed."""
    samples: list[float] = []
    end = time.monotonic() + 0.5
    while len(samples) < 2 or (len(samples) < 500 and time.monotonic() < end):
        start = clock()
        result = call()
        samples.append(1e6 * (clock() - start))
        then(result)
        del result
    return statistics.median(samples[1:])


def block_list(keys: Sequence[cic.RemoteKey], views: Tensors) -> dict[str, Any]:
    """The same copy as a list of contiguous blocks, whose local offsets are pointers."""
    columns = []
    for index, (key, view) in enumerate(zip(keys, views, strict=True)):
        axes = sorted(zip(np.multiply(view.stride(), 2), key.strides, key.shape, strict=True))
        length, rows = 2, np.array([[index, view.data_ptr(), 0, 0]])
        for ours, theirs, size in axes:
            if ours == theirs == length:
                length *= size
            else:
                steps = np.outer(np.arange(size), [0, ours, theirs, 0])
                rows = (steps[:, None] + rows).reshape(-1, 4)
        columns.append(rows + np.array([0, 0, 0, length]))
    names = "key_indices", "local_offsets", "remote_offsets", "lengths"
    return dict(zip(names, np.concatenate(columns).T, strict=True))


def compare_on_gpu(
    title: str,
    make: Callable[..., cic.Transfer],
    keys: Sequence[cic.RemoteKey],
    views: Tensors,
    with_pytorch: Call | None = None,
) -> None:
    """`keys` and `views` are the pairs of arrays that the transfer of `make` must make equal."""
    mapped = [cic.map(key).to_torch() for key in keys]
    pairs, blocks = list(zip(views, mapped, strict=True)), block_list(keys, views)
    size = int(blocks["lengths"].sum())
    (whole, source), expected = empty([[size // 2]] * 2), torch.cat([it.flatten() for it in mapped])
    transfers = {method: make(method=method) for method in ("auto", "kernel", "batch")}
    transfers["batch of rows"] = cic.Transfer("read", keys, None, method="batch", **blocks)
    print(f"\n{title}: {size / 1e6:,.1f} MB in {len(blocks['lengths']):,} rows", flush=True)

    def on_stream(call: Call) -> float:
        return microseconds(lambda: (call(), torch.cuda.synchronize()))

    times = {"one contiguous copy": on_stream(lambda: whole.copy_(source))}
    times["PyTorch's copy_"] = on_stream(with_pytorch or (lambda: [a.copy_(b) for a, b in pairs]))
    for name, transfer in transfers.items():
        torch._foreach_zero_(views)
        transfer.post().wait()
        if not torch.equal(torch.cat([view.flatten() for view in views]), expected):
            raise SystemExit(f"wrong bytes by {name}")
        label = f"auto ({transfer.method})" if name == "auto" else name
        times[label] = microseconds(lambda it=transfer: it.post().wait())  # type: ignore[misc]
    for name, spent in times.items():
        share = times["one contiguous copy"] / spent
        print(
            f"  {name:<22}{spent:12,.1f} us{size / spent / 1e3:9,.1f} GB/s{share:7.0%}", flush=True
        )


def reshard(pipe: Connection, layers: int, hidden: int, width: int) -> tuple[Any, Any]:
    """What one of 2 ranks pulls from 2 of 4. `width` is a source's share of `hidden`."""
    layer = [(width, hidden, 0)] * 3 + [(hidden, width, 1)] + [(4 * width, hidden, 0)] * 2
    model = [*layer, (hidden, 4 * width, 1), (1, hidden, 0), (1, hidden, 0)] * layers
    sources = ask(pipe, [shape for *shape, _ in model for _ in range(2)])
    weights = empty([(rows * (2 - axis), columns * (1 + axis)) for rows, columns, axis in model])
    keys = {f"weight.{at}": sources[2 * at : 2 * at + 2] for at in range(len(model))}
    return keys, {
        name: it.chunk(2, axis) for name, it, (*_, axis) in zip(keys, weights, model, strict=True)
    }


def time_reshard(pipe: Connection) -> None:
    print(f"\n{'reshard, CPU us a tensor':<30}{'make and post':>14}{'post again':>12}{'read':>12}")
    for layers, hidden in [(78, 64), (78, 8192), (780, 64)]:
        keys, slices = reshard(pipe, layers, hidden, 8)
        make = functools.partial(cic.Transfer, "read", keys, slices)
        times = [
            microseconds(lambda: make().post(), cic.Transfer.wait, time.thread_time),  # noqa: B023
            microseconds(make().post, cic.Transfer.wait, time.thread_time),
            microseconds(functools.partial(cic.read, keys, slices), id, time.thread_time),
        ]
        figures = "".join(f"{spent / len(keys):12.2f}" for spent in times)
        print(f"  {len(keys):5,} tensors, {hidden:5,} rows    {figures}", flush=True)


def page_lists(count: int) -> dict[str, Any]:
    ours, theirs = (np.random.default_rng(seed).permutation(PAGES)[:count] for seed in (1, 2))
    return {"local_pages": ours.tolist(), "remote_pages": theirs.tolist()}


def time_nixl(pipe: Connection, keys: list[cic.RemoteKey], cache: Tensors) -> float:
    """Makes and posts the request as vLLM does: by index into lists of all blocks."""
    agent, length = nixl_agent("importer", cache), cache[0][0, 0].nbytes
    peer = agent.add_remote_agent(ask(pipe, None))

    def prepare(name: str, starts: list[Any], stride: int) -> Any:
        rows = np.zeros((2 * LAYERS * PAGES, 3), np.uint64)
        rows[:, 0] = np.add.outer(starts, stride * np.arange(2 * PAGES)).ravel()
        rows[:, 1] = length
        return agent.prep_xfer_dlist(name, agent.get_xfer_descs(rows, "VRAM"))

    local = prepare("NIXL_INIT_AGENT", [layer.data_ptr() for layer in cache], length)
    remote = prepare(peer, [key.remote_address for key in keys], 2 * length)
    halves = PAGES * np.arange(2 * LAYERS)
    ours, theirs = (
        np.add.outer(halves, it).ravel().astype(np.int32) for it in page_lists(64).values()
    )
    native, bindings = agent.agent, importlib.import_module("nixl_cu12._bindings")
    read = bindings.NIXL_READ

    def post() -> Any:
        request = native.makeXferReq(read, local._handle, ours, remote._handle, theirs, b"", [])
        native.postXferReq(request, "")
        return request

    def finish(request: Any) -> None:
        while native.getXferStatus(request) == bindings.NIXL_IN_PROG:
            pass
        native.releaseXferReq(request)

    return microseconds(post, finish)


def kv_cache(pipe: Connection) -> tuple[list[cic.RemoteKey], Tensors]:
    """Half the heads of a head-first cache, and a local one for them."""
    keys = ask(pipe, [(2, PAGES, HEADS, TOKENS, DIM)] * LAYERS)
    return [it[:, :, HEADS // 2 :] for it in keys], empty(
        [(2, PAGES, HEADS // 2, TOKENS, DIM)] * LAYERS
    )


def time_requests(pipe: Connection) -> None:
    print(f"\nKV request of {LAYERS} layers with a head slice, us to make and post")
    keys, cache = kv_cache(pipe)
    prepared = cic.LocalPages(cache, axis=1)
    requests: dict[str, dict[str, Any]] = {
        " 64 pages": {"local": prepared, **page_lists(64)},
        " 64 pages, by the kernel": {"local": prepared, "method": "kernel", **page_lists(64)},
        "640 pages, by the kernel": {"local": prepared, "method": "kernel", **page_lists(640)},
        " 64 pages, with no LocalPages": {"local": cache, "axis": 1, **page_lists(64)},
    }
    for name, options in requests.items():
        make = functools.partial(cic.Transfer.pages, "read", keys, **options)
        spent = microseconds(lambda: make().post(), cic.Transfer.wait)  # noqa: B023
        print(f"  {name:<32}{spent:10.1f}", flush=True)
    if importlib.util.find_spec("nixl_cu12"):
        print(
            f"   64 pages, NIXL's UCX back end   {time_nixl(pipe, keys, cache):10.1f}", flush=True
        )


def compare_requests(pipe: Connection) -> None:
    keys, head_first = kv_cache(pipe)
    token_first = [it.view(2, PAGES, TOKENS, -1, DIM).transpose(2, 3) for it in head_first]
    mapped, lists = [cic.map(key).to_torch() for key in keys], page_lists(64)
    ours, theirs = (torch.tensor(pages, device="cuda") for pages in lists.values())
    pages = list(zip(*lists.values(), strict=True))
    for order, cache in [("head-first", head_first), ("token-first", token_first)]:

        def by_index(cache: Tensors = cache) -> None:
            for layer, source in zip(cache, mapped, strict=True):
                layer[:, ours] = source[:, theirs]

        compare_on_gpu(
            f"KV request to a {order} cache",
            functools.partial(
                cic.Transfer.pages, "read", keys, cic.LocalPages(cache, axis=1), **lists
            ),
            [key[:, page] for key in keys for _, page in pages],
            [layer[:, page] for layer in cache for page, _ in pages],
            by_index,
        )


def compare_reshard(pipe: Connection) -> None:
    keys, slices = reshard(pipe, 78, 1024, 256)
    flat_keys, views = ([it for parts in nest.values() for it in parts] for nest in (keys, slices))
    make = functools.partial(cic.Transfer, "read", keys, slices)
    compare_on_gpu(f"reshard of {len(keys)} tensors", make, flat_keys, views)


def main() -> None:
    os.environ.update(CONFINED)
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    exporter = spawn.Process(target=export, args=(theirs,), daemon=True)
    exporter.start()
    theirs.close()
    gc.freeze()
    if IS_SIMULATED:
        driver.control("no_bytes")
    print_heading()
    comparisons = [] if IS_SIMULATED else [compare_requests, compare_reshard]
    for job in [*comparisons, time_reshard, time_requests]:
        job(pipe)
    pipe.send([])
    exporter.join()


if __name__ == "__main__":
    main()
