"""Copies between arrays whose layouts differ, and those that must be refused."""

import collections
import types

import numpy as np
import pytest

import cuda_ipc_cache as cic
from arrays import DLPackArray, InterfaceArray, gather
from cuda_ipc_cache import Transfer
from driver import Gate, Stream, simulator_only
from peers import run_program

PAGES, TOKENS, HEADS, DIM = 8, 16, 4, 32


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.int16).reshape(shape)


def zeros(*shape, dtype=np.int16, select=np.asarray):
    return DLPackArray(np.zeros(shape, dtype), select)


def values(array):
    return gather(array.first, array.expected.dtype, array.expected.shape, array.expected.strides)


@pytest.fixture
def share(peer):
    return lambda array: peer.share(array.tobytes()).view(array.dtype, array.shape)


def test_unlike_dtype_or_shape_is_refused_by_name_and_nothing_is_copied(share):
    key, first = share(counting(2, 3)), zeros(2, 3)
    for remote, local, reason in [
        (key.view("bfloat16"), zeros(2, 3, dtype=np.float16), r"bfloat16\[2, 3\].*dtypes differ"),
        (key, zeros(3, 2), r"int16\[2, 3\] and its local array is int16\[3, 2\].*shapes differ"),
        (key, zeros(6), "shapes differ"),
        (key, zeros(13, dtype=np.uint8), "sizes differ"),
    ]:
        for copy in (cic.read, cic.write):
            with pytest.raises(cic.InvalidArgumentError, match=rf"\['b'\]\[0\] .*{reason}"):
                copy({"a": key, "b": [remote]}, {"a": first, "b": [local]})
    assert not values(first).any()


def test_plain_bytes_stand_for_the_elements_in_c_order(share):
    whole = counting(4, 6)
    key, flat, columns = share(whole), zeros(16, dtype=np.uint8), zeros(6, 4, select=np.transpose)
    cic.read([key[:, 1:3], key.slice(0, 48)], [flat, columns])
    assert flat.download() == whole[:, 1:3].tobytes()
    np.testing.assert_array_equal(values(columns), whole)


def test_dicts_are_paired_by_name_at_any_depth(share):
    a, b = counting(3), counting(2, 2) + 7
    keys = {"model": {"a": share(a), "b": share(b)}, "step": 7, "betas": (1, 2), "none": None}
    mine = collections.OrderedDict(b=zeros(2, 2), a=zeros(3))
    rest = {"none": None, "betas": (3, 4), "step": 0}
    cic.read(types.MappingProxyType(keys), rest | {"model": mine})
    assert (mine["a"].download(), mine["b"].download()) == (a.tobytes(), b.tobytes())

    batch = (0, zeros(3))
    cic.read((7, keys["model"]["a"]), batch)
    assert batch[1].download() == a.tobytes()

    cycle = []
    cycle.append(cycle)
    for theirs, ours, reason in [
        (keys, rest | {"model": {"a": mine["a"]}}, r"no local array for 'b' in \['model'\]"),
        (keys["model"], mine | {"c": zeros(1)}, "no key for 'c'"),
        (keys["model"], list(mine.values()), "keys are in a dict"),
        (list(keys["model"].values()), mine, "local arrays are in a dict"),
        (cycle, cycle, "nested over 100 deep"),
    ]:
        with pytest.raises(cic.InvalidArgumentError, match=reason):
            cic.read(theirs, ours)
    with pytest.raises(TypeError, match=r"(?s)expected a RemoteKey.*at \['step'\]"):
        cic.read({"step": 7}, {"step": zeros(1)})


def test_destination_is_writable_and_does_not_overlap_itself(peer, share):
    key = share(counting(4, 6))
    with pytest.raises(cic.InvalidArgumentError, match="may share memory"):
        cic.write(key.view("int16", (4, 6), (0, 2)), zeros(4, 6))
    with pytest.raises(cic.InvalidArgumentError, match="may share memory"):
        Transfer.pages(
            "write",
            key.view("int16", (4, 6), (2, 2)),
            zeros(4, 6),
            axis=0,
            local_pages=0,
            remote_pages=0,
        )
    with pytest.raises(cic.InvalidArgumentError, match="destination is read-only"):
        cic.read(key, DLPackArray(counting(4, 6), readonly=True))


@pytest.mark.parametrize("page", [{"axis": 0}, {"page_size": 12}])
def test_last_of_a_repeated_page_wins_as_in_numpy(share, page):
    theirs, local, expected = counting(4, 6), zeros(4, 6), np.zeros((4, 6))
    ours, key = [0, 2, 0, 0], share(theirs)
    Transfer.pages(
        "read", key, local, local_pages=ours, remote_pages=range(4), **page
    ).post().wait()
    expected[ours] = theirs
    np.testing.assert_array_equal(values(local), expected)


def test_tied_arrays_are_read_and_an_overwritten_source_is_refused_by_name(share):
    key, tied = share(counting(2, 6)), zeros(6)
    cic.read({"embed": key[0], "head": key[1]}, {"embed": tied, "head": tied})
    np.testing.assert_array_equal(values(tied), counting(2, 6)[1])
    with (
        cic.map(key[1]) as second,
        pytest.raises(
            cic.InvalidArgumentError, match=r"\['a'\] overlaps the source of array \['b'\]"
        ),
    ):
        cic.read({"a": key[0], "b": key[1]}, {"a": second, "b": tied})


def test_bad_index_is_refused(share):
    key = share(counting(4, 6))
    for index in (4, -5, (0, 0, 0), (..., ...), slice(None, None, 0), 1 << 70):
        with pytest.raises(IndexError, match=r"cannot index int16\[4, 6\]"):
            key[index]
    for index in ([0, 1], np.arange(2), True, 1.0, slice("a")):
        with pytest.raises(TypeError):
            key[index]
    assert key[np.int8(1), -(1 << 70) : 1 << 70] == key[1]


@pytest.mark.parametrize("page", [{"axis": 0}, {"page_size": 2 * TOKENS * HEADS * DIM}])
def test_pages_go_from_a_head_first_cache_to_a_token_first_one(share, page):
    theirs, local = counting(PAGES, TOKENS, HEADS, DIM), zeros(PAGES, TOKENS, HEADS, DIM)
    key = share(theirs.transpose(0, 2, 1, 3)).permute(0, 2, 1, 3)
    Transfer.pages("read", [key], [local], local_pages=[1], remote_pages=[3], **page).post().wait()
    expected = np.zeros_like(theirs)
    expected[1] = theirs[3]
    np.testing.assert_array_equal(values(local), expected)


def test_pages_of_unlike_width_are_refused(share):
    local, size = zeros(PAGES, TOKENS, HEADS, DIM), 2 * TOKENS * HEADS * DIM
    wide = share(counting(PAGES, TOKENS, 2 * HEADS, DIM))
    long = share(counting(PAGES, 2 * TOKENS, HEADS, DIM))
    for key in (
        wide,
        long,
        wide.view("int16", (PAGES, 2 * HEADS, TOKENS, DIM)).permute(0, 2, 1, 3),
    ):
        for page in ({"axis": 0}, {"page_size": size}, {"page_size": 2 * size}):
            with pytest.raises(cic.InvalidArgumentError, match=r"array \[0\] cannot be copied"):
                Transfer.pages("read", key, local, local_pages=[1], remote_pages=[3], **page)
    with pytest.raises(cic.InvalidArgumentError, match="2 local pages of 16 tokens but 2 remote"):
        Transfer.pages(
            "read", long, local, local_pages=[0, 1], remote_pages=[2, 3], axis=0, token_axis=1
        )


def test_page_of_a_cache_with_a_leading_axis_has_both_k_and_v(share):
    theirs, size = counting(2, PAGES, TOKENS, DIM), 2 * TOKENS * DIM
    key, expected = share(theirs), np.zeros_like(theirs)
    expected[:, 1] = theirs[:, 3]
    for pages in [
        {"axis": 1, "local_pages": [1], "remote_pages": [3]},
        {"page_size": size, "local_pages": [1, PAGES + 1], "remote_pages": [3, PAGES + 3]},
    ]:
        local = zeros(*theirs.shape)
        Transfer.pages("read", key, local, **pages).post().wait()
        np.testing.assert_array_equal(values(local), expected)
    for page_size in (size, 2 * size):
        with pytest.raises(cic.InvalidArgumentError, match=r"left out; give axis="):
            Transfer.pages("read", key, local, page_size=page_size, local_pages=1, remote_pages=3)


def test_page_size_may_span_rows_of_the_first_axis(share):
    theirs, local = counting(PAGES * TOKENS, DIM), zeros(2 * TOKENS, DIM)
    pages = {"page_size": 2 * TOKENS * DIM, "local_pages": [1], "remote_pages": [3]}
    Transfer.pages("read", share(theirs), local, **pages).post().wait()
    np.testing.assert_array_equal(values(local)[TOKENS:], theirs[3 * TOKENS : 4 * TOKENS])


def test_bad_page_request_says_why(share):
    key, local = share(counting(4, 6)), zeros(4, 6)
    for options, reason in [
        ({"page_size": 0}, "cannot be 0 bytes"),
        ({}, "say what a page is"),
        ({"axis": 0, "page_size": 12}, "say what a page is"),
        ({"axis": 2}, "has no axis 2"),
        ({"axis": 0, "token_axis": -2}, "both the pages and the tokens"),
        ({"axis": 0, "local_pages": [4]}, "local page 4 is not among the 4"),
        ({"axis": 1, "remote_pages": [-1]}, "remote page -1 is not among the 6"),
        ({"axis": 0, "remote_pages": [0, 1]}, "1 local pages but 2 remote"),
    ]:
        with pytest.raises(cic.InvalidArgumentError, match=reason):
            Transfer.pages(
                "read", key, local, **{"local_pages": [0], "remote_pages": [0]} | options
            )
    prepared = cic.LocalPages({"k": local}, axis=0)
    with pytest.raises(cic.InvalidArgumentError, match=r"\['k'\] .*dtypes differ"):
        Transfer.pages("read", {"k": key.view("float16")}, prepared, local_pages=0, remote_pages=0)


def test_blocks_of_several_keys_must_say_which_they_use(share):
    keys, arrays = [share(counting(4)) for _ in range(3)], [zeros(4) for _ in range(3)]
    with pytest.raises(cic.InvalidArgumentError, match="3 keys; say which"):
        Transfer("read", keys, arrays, lengths=[8, 8, 8])
    with pytest.raises(cic.InvalidArgumentError, match="3 keys; say which"):
        Transfer.strided("read", keys, arrays, length=2, count=4)


def test_write_to_a_mapped_column_slice_leaves_its_neighbours(share):
    expected = counting(4, 6)
    key = share(expected)
    with cic.map(key[:, 2:4]) as columns:
        columns.write(np.full((4, 2), -1, np.int16))
        with pytest.raises(cic.InvalidArgumentError, match="sizes differ"):
            columns.write(bytes(columns.nbytes))
        with pytest.raises(cic.InvalidArgumentError, match="takes no offset"):
            columns.write(bytes(2), 2)
    expected[:, 2:4] = -1
    assert cic.map(key).read() == expected.tobytes()


def test_state_dict_is_resharded_from_four_ranks_to_two_in_one_call(share):
    whole = {"rows": (counting(8, 6), 0), "columns": (counting(6, 8), 1)}
    ranks = [
        {name: share(np.split(it, 4, axis)[rank]) for name, (it, axis) in whole.items()}
        for rank in range(4)
    ]
    mine = {"rows": cic.SharedBuffer((4, 6), "int16"), "columns": cic.SharedBuffer((6, 4), "int16")}
    halves = [
        {"rows": cic.map(mine["rows"].key[part]), "columns": cic.map(mine["columns"].key[:, part])}
        for part in (slice(2), slice(2, 4))
    ]
    cic.read(ranks[2:], halves)
    for name, (it, axis) in whole.items():
        assert mine[name].read() == np.split(it, 2, axis)[1].tobytes()


@pytest.mark.parametrize("method", ["batch", "kernel"])
def test_strided_repost_follows_a_mapping_that_has_moved(share, cache, method):
    theirs, local = counting(8, 6), zeros(8, 2)
    key, other = share(theirs), share(-theirs)
    transfer = Transfer("read", key[:, 2:4], local, cache=cache, method=method)
    assert cache.trim().closed == 1
    with cache.map(other):
        transfer.post().wait()
    assert local.download() == theirs[:, 2:4].tobytes()


@simulator_only
@pytest.mark.parametrize("producer", [DLPackArray, InterfaceArray])
def test_each_request_of_prepared_pages_follows_the_producers_stream(peer, share, producer):
    key, layer = share(counting(4, 6)), producer(counting(4, 6), stream=Stream())
    prepared = cic.LocalPages([layer], axis=0)
    cic.prefetch(key)
    with Gate(layer.stream):
        layer.stream.fill(layer.base, 9, 48)
        transfer = Transfer.pages(
            "write", [key], prepared, local_pages=[0], remote_pages=[3]
        ).post()
        assert not transfer.poll()
    transfer.wait()
    assert peer("buffers[-1].read()")[36:] == b"\x09" * 12


def test_transfer_that_the_host_has_no_memory_for_is_an_error(peer):
    program = """
        import resource, numpy as np
        key, local = cic.RemoteKey(values[0]), cic.SharedBuffer(4096)
        cic.read(key, local)
        many = np.broadcast_to(np.int8(0), cic.MAX_BLOCKS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), resource.RLIM_INFINITY))
        pages = {"local_pages": many, "remote_pages": many}
        fewer_pages = {name: many[: 1 << 22] for name in pages}
        in_place = {"local_stride": 0, "remote_stride": 0}
        for make in [
            lambda: cic.Transfer("read", key, local, remote_offsets=many, lengths=1),
            lambda: cic.Transfer.strided("read", key, local, length=1, count=len(many), **in_place),
            lambda: cic.Transfer.strided("read", key, local, length=1, count=1, local_offset=many),
            lambda: cic.Transfer.pages("read", key, local, page_size=1, **pages),
            lambda: cic.Transfer.pages("read", key, local, axis=0, **pages),
            lambda: cic.Transfer.pages("read", key, local, axis=0, **fewer_pages),
        ]:
            try:
                make()
            except cic.OsError as error:
                print(os.strerror(error.errno))
        cic.read(key, local)
    """
    assert run_program(program, peer.share(bytes(4096))) == ("Cannot allocate memory\n" * 6, "")
