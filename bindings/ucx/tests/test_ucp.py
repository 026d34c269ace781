"""Puts, gets and tags between two processes of UCX 1.22's wheel."""

import random
from types import SimpleNamespace

import pytest

from driver import MIB, eventually
from world import KINDS_BY_FD, MOMENT_MS, mappings

GOOD, BUSY, BAD_ADDRESS = "Success", "Operation in progress", "Address not valid"
# The VMM range has three chunks.
SIZE, PAGE = 6 * MIB, 4096
SETTINGS = {
    # After a keepalive over TCP, a flush would wait for the peer's progress.
    "UCX_KEEPALIVE_INTERVAL": "inf",
    # Otherwise UCX turns a fence into a flush.
    "UCX_FENCE_MODE": "weak",
}
# UCX's usual hooks cannot patch the simulator, and without hooks its registration cache is off.
CACHING = {"UCX_MEM_CUDA_HOOK_MODE": "reloc"}


@pytest.fixture
def side(world, ucp):
    def start(name, kind="legacy", device=0, **variables):
        process = world.spawn(name, SETTINGS | variables)
        worker = process.worker(ucp, device)
        memory = worker.allocate(kind, SIZE)
        return SimpleNamespace(process=process, worker=worker, memory=memory, kind=kind)

    return start


def connect(one, other, handles_errors=True):
    """After it, the two need no progress of each other's for a put or a get."""
    for own, theirs in [(one, other), (other, one)]:
        own.endpoint = own.worker.connect(theirs.worker.address(), handles_errors)
    together(*[(it, it.worker.post(it.endpoint, "flush")) for it in [one, other]])
    for own in [one, other]:
        own.process.control("record")


def together(*pending):
    """Waits for each side's requests, with progress on all sides."""
    left = list(pending)

    def step():
        for own, _ in pending:
            own.worker.progress()
        for own, requests in list(left):
            status = own.worker.wait(requests, 0)
            assert status in [[GOOD], [BUSY]]
            if status == [GOOD]:
                left.remove((own, requests))
        return not left

    eventually(step)


def share(exporter, importer, memory=None):
    exporter.handle, packed = exporter.worker.map(memory or exporter.memory)
    return importer.worker.unpack(importer.endpoint, packed)


def run(own, *operations):
    return own.worker.wait(own.worker.post(own.endpoint, *operations))


def pair(side, kind="legacy"):
    exporter, importer = side("exporter", kind), side("importer", kind)
    connect(exporter, importer)
    return exporter, importer, share(exporter, importer)


def contents(own):
    return own.worker.read(own.memory)


def opened(own):
    return mappings(own.process, own.kind)


def send(sender, receiver):
    sent = sender.worker.send_tagged(sender.endpoint, sender.memory)
    together((sender, sent), (receiver, receiver.worker.receive_tagged(receiver.memory)))
    assert contents(receiver) == contents(sender)


@pytest.mark.parametrize("kind", KINDS_BY_FD)
def test_scattered_pages_arrive_by_get_put_and_list_in_a_few_calls(world, side, kind):
    world.environment |= CACHING
    exporter, importer, key = pair(side, kind)
    ours, theirs = importer.memory.pages(PAGE), exporter.memory.pages(PAGE)
    handle, _ = importer.worker.map(importer.memory)
    for seed, operation in enumerate(["get", "put", "list"]):
        order = random.Random(seed).sample(range(len(ours)), len(ours))
        source = exporter if operation == "get" else importer
        source.worker.write(source.memory, random.Random(seed).randbytes(SIZE))
        blocks = [(ours[i], theirs[at], key) for i, at in enumerate(order)]
        if operation == "list":
            requests = importer.worker.put_list(importer.endpoint, handle, blocks)
        else:
            requests = importer.worker.post(importer.endpoint, *[(operation, *it) for it in blocks])
        assert set(importer.worker.wait(requests)) == {GOOD}
        remote = contents(exporter)
        assert contents(importer) == b"".join(remote[at * PAGE :][:PAGE] for at in order)
    assert 3 <= sum(map(importer.process.count, ["cuMemcpyBatchAsync_v2", "cuLaunchKernel"])) <= 6
    assert importer.process.count("cuMemcpyAsync") == 0
    # Unmapping takes the memory back, with no call by the importer.
    assert opened(importer) > 0
    exporter.worker.unmap(exporter.handle)
    assert opened(importer) == 0


@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.parametrize("kind", KINDS_BY_FD)
def test_rendezvous_opens_the_memory_once_and_both_exit_silently(world, side, kind, caches):
    world.environment |= CACHING if caches else {}
    sender, receiver = side("sender", kind), side("receiver", kind, device=1)
    connect(sender, receiver, handles_errors=caches)
    opens = {"legacy": "cuIpcOpenMemHandle_v2", "vmm_fd": "cuMemAddressReserve"}
    for seed in range(3):
        sender.worker.write(sender.memory, random.Random(seed).randbytes(SIZE))
        send(sender, receiver)
    assert receiver.process.count(opens.get(kind, "cuMemPoolImportPointer")) == 1
    send(receiver, sender)
    assert min(opened(sender), opened(receiver)) > 0
    for own in [sender, receiver]:
        own.process.send("exit", 3)
        assert own.process.ending() == (3, "")


def test_operations_on_one_peer_stay_in_order(side):
    exporter, importer, key = pair(side)
    (a, b, c), remote = importer.memory.pages(PAGE)[:3], exporter.memory.part(0, PAGE)
    puts = [("put", it, remote, key) for it in [a, b]]
    last = importer.worker.read(b)
    assert run(importer, *puts, ("get", c, remote, key), "flush") == [GOOD] * 4
    assert importer.worker.read(c) == exporter.worker.read(remote) == last


def test_stopped_peer_blocks_no_progress_and_holds_up_others_only_at_a_fence(side):
    slow, importer, slow_key = pair(side)
    to_slow, quick = importer.endpoint, side("quick")
    connect(quick, importer)
    key, (a, b) = share(quick, importer), importer.memory.pages(PAGE)[:2]
    slow.process.stop()
    first = importer.worker.post(to_slow, ("get", a, slow.memory, slow_key))
    assert run(importer, ("get", b, quick.memory, key)) == [GOOD]
    fenced = importer.worker.post(importer.endpoint, "fence", ("put", a, quick.memory, key))
    assert importer.worker.wait(first + fenced, 0) == [BUSY, BUSY]
    importer.worker.send("wait", first + fenced)
    slow.process.resume()
    assert importer.process.answer() == [GOOD, GOOD]
    assert contents(quick)[:PAGE] == contents(slow)[:PAGE]


def test_worker_sleeps_until_the_gpu_is_done(side):
    exporter, importer, key = pair(side)
    assert run(importer, ("get", importer.memory, exporter.memory, key)) == [GOOD]
    importer.process.control("pause_streams")
    requests = importer.worker.post(
        importer.endpoint, ("put", importer.memory, exporter.memory, key)
    )
    assert importer.worker.wait(requests, MOMENT_MS) == [BUSY]
    importer.worker.send("wait", requests)
    exporter.process.control("resume_streams", "importer")
    assert importer.process.answer() == [GOOD]


def test_revoked_key_fails_its_own_operations_and_leaks_no_request(side):
    exporter, importer, key = pair(side)
    other = exporter.worker.allocate("legacy", PAGE)
    revoked = share(exporter, importer, other)
    exporter.worker.unmap(exporter.handle)
    a, b, c = importer.memory.pages(PAGE)[:3]
    before, good = importer.worker.read(b), exporter.memory
    gets = [("get", a, good, key), ("get", b, other, revoked), ("get", c, good, key)]
    assert run(importer, *gets, "flush") == [GOOD, BAD_ADDRESS, GOOD, BAD_ADDRESS]
    page = contents(exporter)[:PAGE]
    assert contents(importer)[: 3 * PAGE] == page + before + page
    assert run(importer, ("put", b, good, key), "flush") == [GOOD, GOOD]

    handle, _ = importer.worker.map(importer.memory)
    blocks = [(a, good, key), (b, other, revoked), (c, good, key)]
    assert importer.worker.wait(importer.worker.put_list(importer.endpoint, handle, blocks)) == [
        BAD_ADDRESS
    ]
    assert importer.worker.peer_failures() == 0
    importer.worker.unmap(handle)
    importer.worker.send("finish", importer.endpoint, [key, revoked])
    eventually(lambda: exporter.worker.progress() or importer.process.pipe.poll())
    (line,) = importer.process.output().splitlines()
    assert "WARN  cuda-ipc-cache:" in line
    assert "revoked" in line


@pytest.mark.parametrize("kind", KINDS_BY_FD)
def test_killed_peer_fails_the_endpoint_and_its_memory_is_let_go(side, kind):
    exporter, importer, key = pair(side, kind)
    get = ("get", importer.memory, exporter.memory, key)
    assert run(importer, get) == [GOOD]
    assert opened(importer) > 0
    exporter.process.kill()
    eventually(lambda: opened(importer) == 0)
    assert run(importer, get) == ["Connection reset by remote peer"]
    assert importer.worker.peer_failures() == 1


def test_failed_rendezvous_invalidates_the_senders_key(world, side):
    world.environment |= CACHING
    sender, receiver = side("sender"), side("receiver")
    bystander = side("bystander")
    connect(sender, bystander)
    send(sender, bystander)
    sender.memory, first = sender.worker.allocate("legacy", SIZE), sender.memory
    send(sender, bystander)
    sender.memory = first
    to_bystander = sender.endpoint
    connect(sender, receiver)
    send(sender, receiver)
    receiver.process.stop()
    sent = sender.worker.send_tagged(sender.endpoint, sender.memory)
    assert (sender.worker.wait(sent, 0), opened(bystander)) == ([BUSY], 2)
    receiver.process.kill()
    assert sender.worker.wait(sent) != [GOOD]
    assert opened(bystander) == 1
    sender.endpoint = to_bystander
    send(sender, bystander)


@pytest.mark.parametrize("visible", ["0,1", "1"])
def test_gpu_out_of_reach_falls_back_with_one_warning(world, side, visible):
    world.environment["CUDA_SIM_CONFIG"] = "non_peers=0-1"
    sender = side("sender")
    receiver = side("receiver", device=visible.count(","), CUDA_VISIBLE_DEVICES=visible)
    connect(sender, receiver)
    eventually(lambda: send(sender, receiver) or "peer access" in receiver.process.output())
    send(sender, receiver)
    assert (opened(receiver), len(receiver.process.output().splitlines())) == (0, 1)


def test_gpu_that_is_hidden_but_in_reach_is_used_once_a_map_has_shown_that(side):
    sender, receiver = side("sender"), side("receiver", CUDA_VISIBLE_DEVICES="1")
    connect(sender, receiver)

    def is_direct():
        before = receiver.process.count("cuMemcpyAsync")
        send(sender, receiver)
        return receiver.process.count("cuMemcpyAsync") == before + 1

    eventually(is_direct)
    assert receiver.process.output() == ""


def test_memory_that_cannot_be_shared_falls_back_with_one_warning(side):
    sender, receiver = side("sender", "default_pool"), side("receiver", "default_pool")
    connect(sender, receiver)
    for _ in range(2):
        send(sender, receiver)
    (line,) = sender.process.output().splitlines()
    assert "no export handle type" in line


@pytest.mark.parametrize("kind", KINDS_BY_FD)
def test_lease_of_the_python_module_outlasts_the_transports_mapping(world, side, kind):
    pytest.importorskip("cuda_ipc_cache")
    world.environment["CUDA_SIM_CONFIG"] = "one_close_unmaps_all"
    exporter, importer, key = pair(side, kind)
    packed = exporter.process.register(exporter.memory)
    lease = "import cuda_ipc_cache as cic; kept = cic.map(cic.RemoteKey.from_bytes(packed))"
    importer.process.evaluate(lease, packed=packed)
    assert run(importer, ("get", importer.memory, exporter.memory, key)) == [GOOD]
    exporter.worker.unmap(exporter.handle)
    assert importer.process.entries() == 0
    assert importer.process.evaluate("", "kept.read()") == contents(exporter)
