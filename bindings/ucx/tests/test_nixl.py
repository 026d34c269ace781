"""NIXL's own UCX back end, from its wheel, with the calls that the connectors make."""

import random

import pytest

from driver import MIB, eventually
from world import KINDS_BY_FD, fails, mappings

LAYERS, PAGE = 2, 4096
# Three chunks of VMM memory.
LAYER = 6 * MIB

pytestmark = pytest.mark.usefixtures("nixl")


class Engine:
    """A process with a paged cache."""

    def __init__(self, world, name, kind, variables=None, **config):
        self.process, self.kind = world.spawn(name, variables), kind
        self.agent = self.process.agent(name, ["UCX"], **config)
        self.layers = [self.agent.share(kind, LAYER) for _ in range(LAYERS)]
        self.pages = [page for layer in self.layers for page in layer.pages(PAGE)]
        self.process.control("record")

    def contents(self):
        data = b"".join(self.agent.read(layer) for layer in self.layers)
        return [data[at : at + PAGE] for at in range(0, len(data), PAGE)]

    def shuffled(self, count):
        return random.Random(self.process.log.stem).sample(range(len(self.pages)), count)

    def calls(self):
        count = self.process.count
        return count("cuMemcpyBatchAsync_v2") + count("cuLaunchKernel"), count("cuMemcpyAsync")


def assert_copied(destination, before, ours, source, theirs):
    pages = source.contents()
    for to, at in zip(ours, theirs, strict=True):
        before[to] = pages[at]
    assert destination.contents() == before


def read_as_vllm(decode, prefill, count, note):
    ours, theirs, before = decode.shuffled(count), prefill.shuffled(count), decode.contents()
    lists = decode.pages, ours, "prefill", prefill.pages, theirs
    request = decode.agent.prepare_by_index("READ", *lists, note)
    request.post()
    request.wait()
    request.release()
    assert eventually(prefill.agent.notes) == {"decode": [note]}
    assert_copied(decode, before, ours, prefill, theirs)


@pytest.mark.parametrize("kind", KINDS_BY_FD)
def test_decode_reads_pages_as_vllm_does_across_a_sleep(world, kind):
    prefill, decode = (Engine(world, it, kind, num_threads=4) for it in ["prefill", "decode"])
    decode.agent.load(prefill.agent.metadata())
    read_as_vllm(decode, prefill, 1000, b"request 1")
    batches, single_copies = decode.calls()
    assert (batches <= 20, single_copies <= 20) == (True, True), decode.calls()
    assert mappings(decode.process, kind, own=LAYERS) == LAYERS

    prefill.agent.deregister(*prefill.layers)
    assert mappings(decode.process, kind, own=LAYERS) == 0
    decode.agent.remove("prefill")
    for layer in prefill.layers:
        prefill.agent.register(layer)
    decode.agent.load(prefill.agent.metadata())
    # Enough for NIXL to split the list among its threads.
    read_as_vllm(decode, prefill, 3000, b"request 2")
    for engine in [decode, prefill]:
        engine.process.send("exit", 3)
        assert engine.process.ending() == (3, "")


@pytest.mark.parametrize(
    ("kind", "lists"), [("legacy", "n"), ("vmm_fd", "n"), ("pool_fd", "n"), ("legacy", "y")]
)
def test_prefill_writes_pages_and_host_data_as_sglang_does(world, kind, lists):
    variables = {"NIXL_UCX_SGL_ENABLE": lists}
    prefill, decode = (Engine(world, it, kind, variables) for it in ["prefill", "decode"])
    ours, theirs = (
        engine.agent.share_host(b"%d" % i * 64) for i, engine in enumerate([prefill, decode])
    )
    prefill.agent.load(decode.agent.metadata())
    sources, targets, before = prefill.shuffled(1000), decode.shuffled(1000), decode.contents()
    local, remote = [prefill.pages[i] for i in sources], [decode.pages[i] for i in targets]
    prefill.agent.move("WRITE", local, "decode", remote, b"7_kv")
    assert eventually(decode.agent.notes) == {"prefill": [b"7_kv"]}
    prefill.agent.move("WRITE", [ours], "decode", [theirs], b"7_aux", segment="DRAM")
    assert eventually(decode.agent.notes) == {"prefill": [b"7_aux"]}
    assert decode.agent.read_host(theirs) == b"0" * 64
    assert_copied(decode, before, targets, prefill, sources)
    assert 1 <= prefill.calls()[0] <= 20

    decode.process.kill()
    eventually(lambda: mappings(prefill.process, kind, own=LAYERS) == 0)
    with fails("nixlRemoteDisconnectError"):
        prefill.agent.move("WRITE", local, "decode", remote)


def test_deregistered_layer_fails_the_request_though_its_last_block_is_good(world):
    prefill, decode = (Engine(world, it, "legacy") for it in ["prefill", "decode"])
    decode.agent.load(prefill.agent.metadata())
    prefill.agent.deregister(prefill.layers[0])
    with fails("nixl"):
        decode.agent.move("READ", decode.layers, "prefill", prefill.layers, b"never")
    decode.agent.move("READ", decode.layers[:1], "prefill", prefill.layers[1:], b"good")
    assert eventually(prefill.agent.notes) == {"decode": [b"good"]}
    assert decode.agent.read(decode.layers[0]) == prefill.agent.read(prefill.layers[1])


def test_it_is_chosen_beside_cuda_ipc_and_for_a_gpu_that_the_process_does_not_see(world):
    world.launcher = [*world.launcher[:2], "--keep-cuda-ipc", "--"]
    prefill = Engine(world, "prefill", "legacy")
    decode = Engine(world, "decode", "legacy", {"CUDA_VISIBLE_DEVICES": "1"})
    decode.agent.load(prefill.agent.metadata())
    read_as_vllm(decode, prefill, 1000, b"request")
    assert 1 <= decode.calls()[0] <= 20
