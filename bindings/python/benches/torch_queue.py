"""Times messages of one new tensor through a `torch.multiprocessing` queue, from end to end.

Each way has a producer and a consumer of its own, and the ways take turns in short rounds, so that
a machine whose speed drifts treats them alike. With no GPU, run it under `cuda-ipc-cache simulate`.
"""

import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing

import cuda_ipc_cache as cic
import cuda_ipc_cache.torch
from heading import print_heading

ROUNDS = 31
SECONDS_A_ROUND = 0.03
SPAWN = torch.multiprocessing.get_context("spawn")
WAYS: dict[str, Callable[[torch.Tensor], object]] = {
    "pytorch_ipc": lambda tensor: tensor,
    "share": cic.share,
    "install": lambda tensor: tensor,
    "no tensor": lambda _: None,
}


def consume(queue: Any, answers: Any) -> None:
    """Opens and drops each tensor. It answers the last of a batch, with its bytes if asked to."""
    while message := queue.get():
        tensor, is_last, is_checked = message
        tensor = tensor.open() if isinstance(tensor, cic.Shared) else tensor
        seen = tensor.tolist() if is_checked and tensor is not None else None
        del message, tensor
        if is_last:
            answers.put(seen)


def produce(way: str, orders: Connection) -> None:
    """For each order, the seconds a message when that many are sent before each answer."""
    if way == "install":
        cuda_ipc_cache.torch.install()
    wrap, queue, answers = WAYS[way], SPAWN.Queue(), SPAWN.SimpleQueue()
    consumer = SPAWN.Process(target=consume, args=(queue, answers))
    consumer.start()
    while batch := orders.recv():
        expected = torch.rand(1024)
        queue.put((wrap(expected.cuda()), True, True))
        if answers.get() != (None if way == "no tensor" else expected.tolist()):
            raise SystemExit(f"wrong bytes by {way}")
        start, count = time.perf_counter(), 0
        while time.perf_counter() < start + SECONDS_A_ROUND:
            for number in range(1, batch + 1):
                queue.put((wrap(torch.empty(1024, device="cuda")), number == batch, False))
            answers.get()
            count += batch
        orders.send((time.perf_counter() - start) / count)
    queue.put(None)
    consumer.join()
    torch.cuda.ipc_collect()


def start_producer(way: str) -> Connection:
    ours: Connection
    ours, theirs = SPAWN.Pipe()
    SPAWN.Process(target=produce, args=(way, theirs)).start()
    return ours


def time_round(producer: Connection, batch: int) -> float:
    producer.send(batch)
    seconds: float = producer.recv()
    return seconds


def main() -> None:
    producers = {way: start_producer(way) for way in WAYS}
    print_heading()
    print("in flight  way          µs a message  times faster")
    for batch in (1, 100):
        rounds = [
            {way: time_round(producer, batch) for way, producer in producers.items()}
            for _ in range(ROUNDS)
        ]
        for way in WAYS:
            seconds = statistics.median(it[way] for it in rounds)
            gain = statistics.median(it["pytorch_ipc"] / it[way] for it in rounds)
            print(f"{batch:9}  {way:<12}{1e6 * seconds:13.1f}{gain:14.2f}", flush=True)
    for producer in producers.values():
        producer.send(0)


if __name__ == "__main__":
    main()
