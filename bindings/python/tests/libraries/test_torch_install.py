"""`torch.multiprocessing` once `cuda_ipc_cache.torch.install()` has been called."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cuda_ipc_cache as cic
from driver import PATIENCE

TESTS = str(Path(__file__).parents[1])
PRELUDE = """
import multiprocessing, pickle, cuda_ipc_cache.torch
from multiprocessing.reduction import ForkingPickler
from tensors import *
spawn = multiprocessing.get_context("spawn")
dumps = lambda value: bytes(ForkingPickler.dumps(value))
plain = dumps(big := [bytearray(1 << 17), "text"])
cuda_ipc_cache.torch.install()
cuda_ipc_cache.torch.install()
"""


@pytest.fixture(scope="module")
def installed(start):
    return start("torch", PRELUDE)


def test_message_with_no_cuda_tensor_is_unchanged(installed):
    assert installed("dumps(big) == plain")
    assert installed("dumps((1, 'a')) == pickle.dumps((1, 'a'))")


@pytest.mark.parametrize(
    "message",
    [
        "(it, 1 - 2**63, 0.5, None, True, 'label', it)",
        "[it, -(2**64)]",
        "{'a': it, 2: 2**64}",
        r"{'\ud800': it}",
        r"(it, '\ud800')",
        "{frozenset(): it}",
        "(it, http.HTTPStatus.OK)",
        "(it, torch.ones(2))",
        "collections.defaultdict(list, a=it)",
    ],
)
def test_short_message_arrives_as_a_pickle_would(installed, message):
    code = f"""
        import collections, http
        it = full(1, 2)
        sent = {message}
        got = pickle.loads(dumps(sent))
        def facts(nest):
            keys, items = zip(*nest.items()) if isinstance(nest, dict) else ((), nest)
            values = [(v.tolist(), v.is_shared()) if torch.is_tensor(v) else v for v in items]
            tensors = {{id(v) for v in items if torch.is_tensor(v)}}
            return type(nest), keys, values, list(map(type, items)), len(tensors)
        seen = facts(got) == facts(sent), cic.stats().shares.live
        del got
        driver.eventually(lambda: cic.stats().shares.live == 0)
        seen
    """
    assert installed(code) == (True, 1)


def test_message_is_one_share_and_keeps_its_objects(installed, importer):
    code = """
        model, flat = torch.nn.Linear(2, 2).cuda(), torch.arange(8).cuda()
        cycle = [model, model.weight, flat[2:], flat[:4], {7}]
        cycle.append(cycle)
        dumps(cycle), cic.stats().shares.live, model.weight.tolist()
    """
    data, shares, weight = installed(code)
    code = """
        import pickle
        model, weight, late, early, seven, cycle = pickle.loads(data)
        fill(late, 0)
        facts = [
            model.weight is weight is cycle[1],
            type(weight) is torch.nn.Parameter and weight.requires_grad,
            late.untyped_storage() is early.untyped_storage(),
        ]
        seen = weight.tolist(), early.tolist(), seven, facts
        del model, weight, late, early, cycle[:]
        seen
    """
    assert (shares, *importer(code, data=data)) == (1, weight, [0, 1, 0, 0], {7}, [True] * 3)
    installed("driver.eventually(lambda: cic.stats().shares.live == 0)")


@pytest.mark.parametrize("with_tensor", ["TTF", "FTT", "TFT"])
def test_one_pickler_may_dump_several_messages(installed, importer, with_tensor):
    code = """
        import io
        pickler, label = ForkingPickler(file := io.BytesIO()), ["the same list in each"]
        sent = [torch.tensor([at]).cuda() if it == "T" else at for at, it in enumerate(with_tensor)]
        for value in sent:
            pickler.dump([label, value])
        file.getvalue()
    """
    data = installed(code, with_tensor=with_tensor)
    code = """
        import io, pickle
        load = pickle.Unpickler(io.BytesIO(data)).load
        [(label, int(value)) for label, value in (load(), load(), load())]
    """
    assert importer(code, data=data) == [(["the same list in each"], at) for at in range(3)]
    installed("del sent, value, pickler; driver.eventually(lambda: cic.stats().shares.live == 0)")


def test_tensor_may_come_back_to_its_sender(installed):
    code = """
        tensor = full(1, 2)
        fill(pickle.loads(dumps(pickle.loads(dumps(tensor))[1:])), 2).tolist()
        driver.eventually(lambda: cic.stats().shares.live == 0)
        tensor.tolist()
    """
    assert installed(code) == [1, 2]


def test_received_tensor_is_forwarded(installed, importer):
    code = "dumps(cic.Shared(data).open()[1:])"
    data = installed(code, data=importer("bytes(cic.share(tensor := full(1, 3)))"))
    importer("import pickle; fill(pickle.loads(data), 2).tolist()", data=data)
    assert importer("tensor.tolist()") == [1, 2, 2]
    importer("driver.eventually(lambda: cic.stats().shares.live == 0)")


def test_message_with_a_tensor_that_cannot_be_shared_holds_nothing(installed):
    with pytest.raises(cic.InvalidArgumentError):
        installed("dumps([full(1), noise(2, dtype=torch.complex64).conj()])")
    assert installed("cic.stats().shares.live") == 0


@pytest.mark.parametrize("queue", ["Queue", "JoinableQueue"])
def test_queue_follows_the_side_stream_of_the_thread_that_puts(installed, queue):
    code = f"""
        queue, tensor = spawn.{queue}(), full(0)
        with slow_side_stream():
            queue.put([fill(tensor, 5)])
        queue.get()[0].tolist()
    """
    assert installed(code) == [5] * 8


def test_executor_reports_a_task_that_does_not_pickle_with_per_thread_streams(start, need):
    need("cupy")
    process = start("torch", PRELUDE, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
    code = """
        import cupy, concurrent.futures
        torch.cuda.init()
        multiprocessing.current_process().daemon = False  # So that it may have children.
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            error = pool.submit(threading.Lock().locked).exception(driver.PATIENCE / 2)
        finally:
            for child in multiprocessing.active_children():
                child.kill()
        str(error)
    """
    assert "cannot pickle" in process(code)


@pytest.mark.parametrize("sent", ["full(1)", "cic.share(full(1))"])
@pytest.mark.parametrize(
    ("send", "error"),
    [
        ("ours, _ = spawn.Pipe(); _.close(); ours.send({})", BrokenPipeError),
        ("ours = spawn.SimpleQueue(); ours.close(); ours.put({})", OSError),
        ("dumps([{}, threading.Lock()])", TypeError),
    ],
)
def test_message_that_is_not_sent_holds_nothing(installed, sent, send, error):
    with pytest.raises(error):
        installed(send.format(sent))
    installed("driver.eventually(lambda: cic.stats().shares.live == 0)")


@pytest.mark.parametrize("program", ["torch_channels.py", "torch_pools.py"])
def test_program(environment, need, program):
    need("torch")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(program)],
        env=environment
        | {"PYTHONPATH": os.pathsep.join([environment.get("PYTHONPATH", ""), TESTS])},
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "done\n")
