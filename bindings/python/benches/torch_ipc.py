"""Times handing tensors to other processes, beside PyTorch's own IPC. Build the wheel for release.

It uses the driver that PyTorch finds. With no GPU, run it under `cuda-ipc-cache simulate`: the
figures are then the host's share of the work, and say nothing of a GPU.
"""

import argparse
import contextlib
import gc
import pickle
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.multiprocessing

import cuda_ipc_cache as cic
import cuda_ipc_cache.torch
import driver
from heading import print_heading

CHECKED = 1024  # The elements of each tensor that change with each step, and are checked.
MAX_WARM_STEPS = 1001
SECONDS_A_ROW = 1.5  # No warm step but the first starts after this.
IS_SIMULATED = driver.is_simulated()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--large", action="store_true", help="add 100,000 tensors and 8 receivers")
parser.add_argument("--cpu-time", action="store_true", help="leave out waits, on a busy machine")
OPTIONS = parser.parse_args()  # The receivers get the same.
clock = time.thread_time if OPTIONS.cpu_time else time.perf_counter

Tensors = dict[str, Any]
Offer = Iterator[tuple[Callable[[Any], Tensors], object]]
Way = Callable[[Tensors], Offer]
"""Yields a function and the argument from which that makes a receiver's tensors; both are
pickled. It goes on once the receivers have dropped them."""


def pytorch_ipc(tensors: Tensors) -> Offer:
    yield unchanged, tensors
    torch.cuda.ipc_collect()


def share(tensors: Tensors) -> Offer:
    yield open_share, cic.share(tensors)


def register(tensors: Tensors) -> Offer:
    registrations = [cic.register(tensor) for tensor in tensors.values()]
    yield map_keys, {name: it.key for name, it in zip(tensors, registrations, strict=True)}
    cic.revoke_all(registrations)


def install(tensors: Tensors) -> Offer:
    yield unchanged, tensors


def unchanged(tensors: Tensors) -> Tensors:
    return tensors


def open_share(shared: cic.Shared) -> Any:
    return shared.open()


def map_keys(keys: dict[str, cic.RemoteKey]) -> Tensors:
    cic.prefetch(keys.values())
    return OrderedDict((name, cic.map(key).to_torch()) for name, key in keys.items())


class Work(NamedTuple):
    """A state dict of separate tensors."""

    tensors: int
    kibibytes: int = 4
    receivers: int = 1
    ways: tuple[Way, ...] = (pytorch_ipc, share)


EVERY_WAY = (pytorch_ipc, share, register, install)
WORKS = [
    Work(1, ways=EVERY_WAY),
    Work(1_000, ways=EVERY_WAY),
    Work(1_000, kibibytes=1024),
    Work(10_000),
]
LARGE_WORKS = [Work(100_000), Work(1_000, receivers=8)]


def contents(count: int, step: int) -> Any:
    """A row for each tensor, unlike that of any other tensor or step."""
    return torch.arange(step, step + count * CHECKED, dtype=torch.int32).view(count, CHECKED)


def background_seconds() -> float:
    """The CPU time of this process's other threads, but for those that stand in for a GPU."""
    simulated = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended.
            if (task / "comm").read_text().startswith("cuda-sim"):
                simulated += int((task / "schedstat").read_text().split()[0])
    return time.process_time() - time.thread_time() - 1e-9 * simulated


def driver_calls() -> int:
    """Those since it was last called. The simulator counts them from the first time on."""
    calls = driver.read("*")
    driver.control("record,clear_calls")
    return calls


def stop_counting() -> int:
    calls = driver_calls()
    driver.control("reset")
    return calls


def take(message: bytes, count: int, step: int | None) -> tuple[float, float]:
    """The seconds that a receiver needs to open a message, and to drop its tensors."""
    start = clock()
    make, argument = pickle.loads(message)
    tensors = make(argument)
    opening = clock() - start
    if step is not None:
        seen = torch.stack([tensor[:CHECKED].cpu() for tensor in tensors.values()])
        if not torch.equal(seen, contents(count, step)):
            raise SystemExit(f"wrong bytes in step {step} of {count} tensors")
    start = clock()
    del tensors, argument
    return opening, clock() - start


def prepare_process() -> None:
    torch.set_num_threads(1)  # Its idle workers spin, which would count as background time.
    gc.freeze()


def serve(connection: Connection) -> None:
    prepare_process()
    while order := connection.recv():
        connection.send(order[0](*order[1:]))


def ask(receiver: Connection, *order: object) -> Any:
    receiver.send(order)
    return receiver.recv()


def total(receivers: list[Connection], measure: Callable[[], float]) -> float:
    """Over this process and the receivers."""
    return sum((ask(receiver, measure) for receiver in receivers), measure())


def hand_over(
    receivers: list[Connection], way: Way, tensors: Tensors, step: int | None
) -> list[float]:
    """The seconds to send, to open, and to let go on both sides."""
    start = clock()
    offer = way(tensors)
    value = next(offer)
    messages = [bytes(ForkingPickler.dumps(value)) for _ in receivers]
    del value
    sending = clock() - start
    answers = [
        ask(receiver, take, message, len(tensors), step)
        for receiver, message in zip(receivers, messages, strict=True)
    ]
    opening, dropping = map(sum, zip(*answers, strict=True))
    start = clock()
    next(offer, None)
    return [sending, opening, dropping + clock() - start]


def settle(tensors: Tensors) -> None:
    """Shares end on the library's threads, whose CPU time is counted in place of this wait."""
    while cic.stats().shares.live:
        time.sleep(0.001)
    time.sleep(0.01 + 2e-6 * len(tensors))  # One of them may still be letting go of storages.


def run_steps(
    receivers: list[Connection], way: Way, tensors: Tensors, steps: range
) -> tuple[list[float], int]:
    """The parts of the median step and the mean CPU time of other threads, in microseconds for each
    tensor and receiver; and the number of steps that there was time for."""
    before, end, results = (
        total(receivers, background_seconds),
        time.monotonic() + SECONDS_A_ROW,
        [],
    )
    for step in steps:
        for tensor, row in zip(tensors.values(), contents(len(tensors), step), strict=True):
            tensor[:CHECKED].copy_(row)
        torch.cuda.synchronize()
        results.append(hand_over(receivers, way, tensors, step))
        if time.monotonic() > end:
            break
    settle(tensors)
    background = max(total(receivers, background_seconds) - before, 0) / len(results)
    parts = [*sorted(results, key=sum)[len(results) // 2], background]
    return [1e6 * part / len(tensors) / len(receivers) for part in parts], len(results)


def new_tensors(work: Work) -> Tensors:
    """In segments that no receiver has opened."""
    cic.reclaim()
    torch.cuda.empty_cache()
    size = 256 * work.kibibytes
    return OrderedDict(
        (f"layers.{number}.weight", torch.empty(size, dtype=torch.int32, device="cuda"))
        for number in range(work.tensors)
    )


def time_way(receivers: list[Connection], way: Way, work: Work) -> str:
    # Contexts, links and threads are made once, and not timed.
    run_steps(receivers, way, new_tensors(Work(1)), range(1))
    tensors, calls = new_tensors(work), "-"
    first, _ = run_steps(receivers, way, tensors, range(1))
    warm, steps = run_steps(receivers, way, tensors, range(1, 1 + MAX_WARM_STEPS))
    if IS_SIMULATED:
        total(receivers, driver_calls)
        hand_over(receivers, way, tensors, None)
        settle(tensors)
        calls = str(total(receivers, stop_counting))
    figures = "".join(f"{figure:9.2f}" for figure in (sum(first), sum(warm), *warm))
    head = f"{work.tensors:7,}{work.kibibytes:6}{work.receivers:4}  {way.__name__:<12}"
    return f"{head}{figures}{calls:>9}{steps:6}"


def start_receiver() -> Connection:
    spawn = torch.multiprocessing.get_context("spawn")
    ours: Connection
    ours, theirs = spawn.Pipe()
    spawn.Process(target=serve, args=(theirs,), daemon=True).start()
    return ours


def main() -> None:
    works = WORKS + LARGE_WORKS * OPTIONS.large
    receivers = [start_receiver() for _ in range(max(work.receivers for work in works))]
    prepare_process()
    print_heading()
    unit = "microseconds of CPU time" if OPTIONS.cpu_time else "microseconds"
    print(f"{unit} for each tensor and receiver; driver calls in a whole warm step\n")
    columns = ("first", "warm", "= send", "+ open", "+ drop", "+ other", "calls")
    print(f"tensors   KiB  to  {'way':<12}{''.join(f'{name:>9}' for name in columns)} steps")
    total(receivers, background_seconds)  # They have all started.
    rows = [(work, way) for work in works for way in work.ways]
    # `install` cannot be undone, so its rows come last.
    for work, way in sorted(rows, key=lambda row: row[1] is install):
        if way is install:
            cuda_ipc_cache.torch.install()
        print(time_way(receivers[: work.receivers], way, work), flush=True)
    for receiver in receivers:
        receiver.send(None)
    for process in torch.multiprocessing.active_children():
        process.join()


if __name__ == "__main__":
    main()
