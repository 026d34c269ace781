"""Shares of arrays whose library we do not know, and what keeps a share alive."""

import collections
import copy
import gc
import io
import os
import pickle
import signal
import threading
import types
import typing
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import cuda_ipc_cache as cic
from arrays import PRODUCERS, DLPackArray, InterfaceArray, interface_values, noise
from driver import Gate, Stream, eventually, simulator_only


@pytest.fixture(autouse=True)
def no_share_is_left():
    yield
    eventually(lambda: gc.collect() >= 0 and cic.stats().shares == cic.ShareCounts())


def watched(data=b"12345678"):
    """A serialised share of an array that nothing else keeps, and a weak reference to that."""
    array = DLPackArray(np.frombuffer(data, np.uint8))
    return cic.share(array).to_bytes(), weakref.ref(array)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_arrays_of_an_unknown_library_open_as_mappings(peer, producer):
    host = np.arange(24, dtype=np.int16).reshape(4, 6)
    views = [
        lambda it: it,
        lambda it: it[::-1, 1::2].T,
        lambda it: it[:0],
        lambda it: it[1, 2, ...],
    ]
    sent = [producer(host, view) for view in views]
    code = """
        opened = shared.open()
        seen = [(type(it), arrays.interface_values(it).copy(), it.read()) for it in opened]
        opened[0].write(b"ab", 2)
        del shared, opened
        seen
    """
    for (kind, values, data), array in zip(peer(code, shared=cic.share(sent)), sent, strict=True):
        assert (kind, data) == (cic.Mapping, array.expected.tobytes())
        np.testing.assert_array_equal(values, array.expected, strict=True)
    assert sent[0].download()[:6] == b"\0\0ab\2\0"


def test_plain_values_and_containers_keep_their_types():
    ordered = collections.OrderedDict(a=1, b=[])
    ordered.move_to_end("a")
    numbers = [0, -(2**63), 2**64 - 1, True, False, -0.0, float("inf")]
    nest = {"text": "é\0", b"\xff": (), (1, (None, 2.5)): numbers, 7: ordered, None: {}}
    assert repr(pickle.loads(pickle.dumps(cic.share(nest))).open()) == repr(nest)


def test_other_containers_and_numbers_open_as_the_built_in_ones():
    pair = typing.NamedTuple("Pair", [("x", int), ("y", float)])(np.int8(1), np.float32(0.5))
    nest = [pair, collections.defaultdict(list, a=np.True_), types.MappingProxyType({1: 2})]
    assert repr(cic.share(nest).open()) == "[(1, 0.5), {'a': True}, {1: 2}]"


def test_numpy_arrays_are_copied():
    sent = [np.arange(6, dtype=np.float16).reshape(2, 3).T, np.zeros((0, 2), bool), np.array(3j)]
    for ours, theirs in zip(cic.share(sent).open(), sent, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.writeable


def test_what_cannot_be_shared_says_why_and_where():
    cycle, wide = [], [None] * 4096
    cycle.append({"again": cycle})
    array = DLPackArray(noise(8))
    for value, error, reason in [
        ({1, 2}, TypeError, r"not set(.|\n)*at \['it'\]\[1\]"),
        (1 << 64, cic.InvalidArgumentError, "64 bits"),
        ({array: 1}, TypeError, "a key in a share"),
        (np.array([object()]), cic.InvalidArgumentError, "'object' is not supported|\"object\""),
        (cycle, cic.LimitError, "contain itself"),
        ([wide] * 4097, cic.LimitError, "items in a nest"),
    ]:
        with pytest.raises(error, match=reason):
            cic.share({"it": [array, value]})
    alive = weakref.ref(array)
    del array, value
    eventually(lambda: gc.collect() >= 0 and not alive())


def test_memory_lasts_until_the_receiver_drops_its_last_array(peer):
    data, alive = watched()
    cic.reclaim()
    assert cic.stats().shares == cic.ShareCounts(live=1, bytes=8, unopened=1)
    peer("tensor = arrays.Tensor(cic.Shared.from_bytes(data).open())", data=data)
    cic.reclaim()
    assert alive()
    assert cic.stats().shares == cic.ShareCounts(live=1, bytes=8, unopened=0)
    assert peer("tensor.values().tobytes()") == b"12345678"
    peer("tensor.delete()")
    eventually(lambda: not alive())
    with pytest.raises(cic.RevokedError):
        peer("cic.Shared.from_bytes(data).open()")


@pytest.mark.parametrize(
    "give_up",
    [
        lambda data: cic.Shared.from_bytes(data),
        lambda data: cic.cancel_unopened(3600) == 0 and cic.cancel_unopened() == 1,
    ],
)
def test_unopened_copy_can_be_given_up(give_up):
    data, alive = watched()
    assert give_up(data)
    eventually(lambda: not alive())


def test_sender_cancels_its_copies_and_reclaim_lets_go_at_once():
    array = DLPackArray(noise(8))
    shared, alive = cic.share(array), weakref.ref(array)
    copies = [bytes(shared), bytes(shared)]
    assert cic.stats().shares.unopened == len(copies)
    shared.cancel()
    del shared, array
    cic.reclaim()
    assert not alive()


def test_killed_receiver_holds_nothing_and_the_sender_hears(mortal, events):
    data, alive = watched()
    receiver = mortal("opened = cic.Shared(data).open(); cic.own_id()", data=data)
    mortal.kill()
    eventually(lambda: not alive())
    eventually(lambda: events.next(0) == cic.ImporterGone(receiver))


def test_dead_sender_gives_an_error(mortal):
    shared = mortal("cic.share(cic.SharedBuffer(8))")
    mortal.kill()
    with pytest.raises(cic.PeerGoneError):
        shared.open()


def test_keys_wait_for_a_sender_that_is_slow_to_answer(mortal):
    shared = mortal("cic.share(cic.SharedBuffer(8))")
    os.kill(mortal.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, mortal.process.pid, os.WSTOPPED)
    with pytest.raises(cic.TimeoutError):
        shared.open(timeout=0.01)
    threading.Timer(0.2, os.kill, (mortal.process.pid, signal.SIGCONT)).start()
    assert shared.keys.nbytes == 8


@pytest.mark.parametrize("forward", ["shared", "cic.share(shared.open())"])
def test_share_can_be_passed_on(peer, mortal, forward):
    data, alive = watched()
    passed_on = peer(f"shared = cic.Shared(data); it = bytes({forward}); del shared; it", data=data)
    assert mortal("cic.Shared(data).open().read()", data=passed_on) == b"12345678"
    eventually(lambda: not alive())


def test_keys_have_the_same_structure_and_keep_the_share(peer):
    code = """
        host = np.arange(12, dtype="i4").reshape(3, 4)
        cic.share({"step": 3, "all": [arrays.DLPackArray(host[:n].copy()) for n in (3, 0)]})
    """
    keys, local = peer(code).keys, [InterfaceArray(np.zeros((n, 4), "i4")) for n in (3, 0)]
    cic.read(keys, {"step": 0, "all": local})
    assert (keys["step"], interface_values(local[0]).sum()) == (3, 66)
    column = keys["all"][0][:, 1]
    del keys
    peer("cic.reclaim()")
    assert np.frombuffer(cic.map(column).read(), "i4").tolist() == [1, 5, 9]
    del column
    peer("driver.eventually(lambda: cic.stats().shares.live == 0)")


@pytest.mark.parametrize("blocks", [{}, {"lengths": 8}])
def test_transfer_keeps_the_share_of_its_keys(blocks):
    (data, alive), local = watched(), cic.SharedBuffer(8)
    with cic.Transfer("read", cic.Shared(data).keys, local, **blocks) as transfer:
        cic.reclaim()
        transfer.post()
    assert local.read() == b"12345678"
    eventually(lambda: not alive())


def test_key_of_an_opened_mapping_is_revoked_with_the_share(peer):
    data, alive = watched()
    mapping = cic.Shared(data).open()
    assert peer("cic.map(key).read()", key=mapping.key) == b"12345678"
    mapping.release()
    eventually(lambda: not alive())
    with pytest.raises(cic.RevokedError):
        peer("cic.map(key)")


@simulator_only
@pytest.mark.parametrize("producer", PRODUCERS)
def test_receiver_waits_for_the_senders_work_and_the_sender_does_not(peer, producer):
    array = producer(noise(64), stream=Stream())
    with Gate(array.stream):
        array.stream.fill(array.base, 7, 64)
        with pytest.raises(cic.TimeoutError, match="GPU work"):
            peer("shared.open(timeout=0.2)", shared=cic.share(array))
        assert cic.share(array, stream=cic.NO_STREAM).open().nbytes == 64
    assert peer("it = shared.open().read(); del shared; it") == b"\7" * 64


def test_readonly_array_stays_so():
    mapping = cic.share(DLPackArray(noise(8), readonly=True)).open()
    with pytest.raises(cic.Error, match="read-only"):
        mapping.write(b"x")


def test_thread_with_no_context_maps_on_the_gpu_of_the_memory(peer):
    if len(cic.driver_info().devices) < 2:
        pytest.skip("needs two GPUs")
    code = """
        from concurrent.futures import ThreadPoolExecutor
        cache = cic.RegionCache()
        with ThreadPoolExecutor() as pool:
            pool.submit(cache.prefetch, [key]).result()
            found = [pool.submit(call, key).result().device for call in (cache.try_map, cic.map)]
        found, cic.map(key).device
    """
    with cic.SharedBuffer(8, device=1) as buffer:
        assert peer(code, key=buffer.key) == ([1, 1], 0)


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_pickle_that_fails_later_leaves_no_copy(dumps):
    shared, before = cic.share(cic.SharedBuffer(8)), cic.stats().shares.unopened
    sent = dumps(shared)
    with pytest.raises(TypeError, match="lock"):
        dumps([shared, threading.Lock()])
    assert cic.stats().shares.unopened == before + 1
    del shared
    assert pickle.loads(sent).open().nbytes == 8


def test_pickler_that_goes_with_another_error_keeps_its_copy():
    def used_pickler():
        (pickler := pickle.Pickler(file)).dump(cic.share(cic.SharedBuffer(8)))
        return pickler

    file = io.BytesIO()
    with pytest.raises(TypeError):
        int(used_pickler())
    assert copy.copy(pickle.loads(file.getvalue())).open().nbytes == 8
