"""CuPy's arrays, to and from a process that uses PyTorch."""

import numpy as np
import pytest

import cuda_ipc_cache as cic

WRAPS = ["it.to_cupy()", "cp.from_dlpack(it)", "cp.asarray(it)"]
ADD_ONE = "array.set(array.get() + 1); cp.cuda.Device().synchronize()"
SLOW_FILL = """
array = cp.asarray(np.zeros(4, "uint8"))
cp.cuda.Device().synchronize()
with cp.cuda.Stream(non_blocking=True) as stream:
    driver.stall(stream.ptr)
    array.data.memset_async(9, 4)
"""


@pytest.mark.parametrize("view", ["[...]", "[1:, ::2].T", "[::-1, ::-3]", "[:0]"])
def test_importer_sees_the_same_array(cupy, importer, view):
    host = "np.arange(24, dtype='int32').reshape(4, 6)"
    key = cupy.register(f"cp.asarray({host}){view}")
    seen = importer("arrays.interface_values(cic.map(key)).copy()", key=key)
    np.testing.assert_array_equal(seen, eval(host + view), strict=True)


@pytest.mark.parametrize("wrap", WRAPS)
def test_wrapped_array_is_a_view_that_holds_its_lease(cupy, exporter, wrap):
    cupy(f"it = cic.map(key); array = {wrap}; del it; {ADD_ONE}", key=exporter.register("full(1)"))
    assert exporter("tensor.tolist()") == [2] * 8
    with pytest.raises(cic.TimeoutError):
        exporter("registration.revoke(0.02)")
    cupy("del array")
    exporter("registration.revoke()")


@pytest.mark.parametrize(
    "call",
    [
        "    key = (kept := cic.register(array)).key",
        "key = (kept := cic.register(array, stream=stream)).key",
        "    key = cic.share(array).keys",
        "key = cic.share(array, stream=stream).keys",
    ],
)
def test_key_waits_for_the_current_or_the_named_stream(cupy, importer, call):
    assert importer("cic.map(key).read()", key=cupy(f"{SLOW_FILL}{call}\nkey")) == b"\x09" * 4


def test_write_follows_the_current_stream(cupy, importer):
    key = importer.register("noise(4, dtype=torch.uint8)")
    cupy(f"cic.prefetch(key){SLOW_FILL}    cic.write(key, array, device=array.device)", key=key)
    assert importer("tensor.tolist()") == [9] * 4


def test_array_may_hold_its_own_registration(cupy):
    code = """
        class Array(cp.ndarray): pass
        used = cp.get_default_memory_pool().used_bytes
        before, own = used(), Array(8)
        own.registration = cic.register(own)
        del own
        used() - before
    """
    assert cupy(code) == 0


def test_memory_of_the_default_pool_is_refused_with_a_cure(cupy):
    code = """
        with cp.cuda.using_allocator(cp.cuda.malloc_async):
            cic.register(cp.empty(4))
    """
    with pytest.raises(cic.NotShareableError, match="in CuPy, use MemoryPool"):
        cupy(code)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize(("owner", "device"), [(1, 0), (1, 1), (0, 1)])
def test_memory_of_another_gpu_is_never_copied(two_gpus, cupy, importer, wrap, owner, device):
    key = importer.register(f"full(1, device='cuda:{owner}')")
    code = f"it = cic.map(key, {device}); array = {wrap}; array.device.id"
    if "asarray" in wrap and device != 0:
        with pytest.raises(BufferError, match="would copy"):
            cupy(code, key=key)
        return
    assert cupy(code, key=key) == device
    cupy(f"with array.device: {ADD_ONE}\ndel it, array")
    assert importer("tensor.tolist()") == [2] * 8


def test_array_on_another_gpu_than_the_current_one_is_shared(two_gpus, cupy, importer):
    cupy("with cp.cuda.Device(1): array = cp.asarray(np.arange(3))")
    key = cupy.register("array")
    assert importer("cic.map(key).to_torch().tolist()", key=key) == [0, 1, 2]


def test_share_opens_as_cupy_arrays_with_views_of_one_allocation(cupy):
    code = """
        host = np.arange(24, dtype="int32").reshape(4, 6)
        views = lambda it: [it[1:, ::2].T, it[::-1, ::-3], it[:0], it[2, 3, ...], it.view("uint8")]
        nest = [*views(cp.asarray(host)), cp.asarray(host), cp.asarray(host)[::-1]]
        opened = cic.Shared.from_bytes(cic.share(nest).to_bytes()).open()
        del nest
        seen = [arrays.interface_values(it).copy() for it in opened]
        kinds = {type(it) for it in opened}, len({it.data.mem.ptr for it in opened if it.size})
        seen, [*views(host), host, host[::-1]], kinds == ({cp.ndarray}, 3)
    """
    seen, expected, kinds_are_right = cupy(code)
    for ours, theirs in zip(seen, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert kinds_are_right
