"""PyTorch and CuPy, on a real GPU. Each side runs in a new process, with its own allocator."""

import importlib.util

import numpy as np
import pytest

import cuda_ipc_cache as cic
import driver
from peers import Peer

pytestmark = pytest.mark.skipif(not driver.IS_REAL, reason="needs CIC_TEST_DRIVER=real and a GPU")

# About a second, in GPU clock cycles. Its work is still queued when the host moves on.
STALL = "torch.cuda._sleep(2_000_000_000)"
RAW = "lambda it: it.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()"


def need(library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")


def start_torch(allocator=""):
    need("torch")
    process = Peer()
    # PyTorch reads them when it first uses CUDA. Only some releases ask for fds by default.
    settings = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "1"}
    process("os.environ.update(settings)", settings=settings)
    if not process(f"import torch; raw = {RAW}; torch.cuda.is_available()"):
        process.kill()
        pytest.skip("this PyTorch has no CUDA")
    return process


@pytest.fixture(scope="module", params=["", "expandable_segments:True"], ids=["default", "vmm"])
def exporter(request, machine):
    process = start_torch(request.param)
    process.is_expandable = bool(request.param)
    yield process
    process.kill()


@pytest.fixture(scope="module")
def importer(machine):
    process = start_torch()
    yield process
    process.kill()


@pytest.fixture(scope="module")
def cupy(machine):
    need("cupy")
    process = Peer()
    process("import cupy as cp")
    yield process
    process.kill()


def share(exporter, expression):
    return exporter(f"tensor = {expression}; registration = cic.register(tensor); registration.key")


@pytest.mark.parametrize(
    "expression",
    [
        "torch.randn(3, 5, device='cuda')",
        "torch.randn(3, 5, device='cuda', dtype=torch.bfloat16)",
        "torch.randn(3, 5, device='cuda', requires_grad=True)",
        "torch.nn.Linear(4, 4, device='cuda').weight",
        "torch.randn(6, 8, device='cuda')[1::2, 2:7].t()",
        "torch.randn(5, device='cuda').expand(3, 5)",
        "torch.randn(9, device='cuda') > 0",
        "torch.tensor(7, device='cuda')",
        "torch.randn(48 << 18, device='cuda')",  # Several chunks of an expandable segment.
    ],
)
def test_pytorch_wraps_a_peers_tensor(exporter, importer, expression):
    key = share(exporter, expression)
    assert key.kind.startswith("vmm" if exporter.is_expandable else "legacy")
    describe = "str(tensor.dtype), tuple(tensor.shape), raw(tensor)"
    seen = importer(f"tensor = torch.from_dlpack(cic.map(key)); {describe}", key=key)
    assert seen == exporter(describe)
    importer("del tensor")
    exporter("registration.revoke()")


def test_empty_tensor_keeps_its_shape(exporter, importer):
    key = share(exporter, "torch.empty(0, 3, device='cuda')")
    assert importer("tuple(torch.from_dlpack(cic.map(key)).shape)", key=key) == (0, 3)


def test_fp8_tensor_is_shared_by_any_release(exporter, importer):
    key = share(exporter, "torch.randn(4, 4, device='cuda').to(torch.float8_e4m3fn)")
    assert key.dtype == "float8_e4m3fn"
    wrap = "torch.from_dlpack(cic.map(key.view('uint8'))).view(torch.float8_e4m3fn)"
    assert importer(f"raw({wrap})", key=key) == exporter("raw(tensor)")


@pytest.mark.parametrize("wrap", ["torch.from_dlpack(it)", "torch.as_tensor(it, device='cuda')"])
def test_wrapping_makes_no_copy(exporter, importer, wrap):
    key = share(exporter, "torch.zeros(8, device='cuda')")
    importer(f"it = cic.map(key); {wrap}.add_(2); torch.cuda.synchronize(); del it", key=key)
    assert exporter("tensor.tolist()") == [2] * 8
    exporter("registration.revoke()")


def test_key_waits_for_the_current_stream(exporter, importer):
    code = f"""
        tensor = torch.zeros(8, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            {STALL}
            key = cic.key_for(tensor.fill_(5))
        key
    """
    assert importer("torch.from_dlpack(cic.map(key)).tolist()", key=exporter(code)) == [5] * 8


def test_lease_outlasts_the_tensor_and_its_work_on_a_side_stream(exporter, importer):
    code = f"""
        with cic.map(key) as mapping:
            tensor = torch.from_dlpack(mapping)
        copy = torch.empty_like(tensor)
        with torch.cuda.stream(torch.cuda.Stream()):
            {STALL}
            copy.copy_(tensor)
        del tensor, mapping
    """
    importer(code, key=share(exporter, "torch.full((8,), 3.0, device='cuda')"))
    exporter("registration.revoke(); tensor.zero_(); torch.cuda.synchronize()")
    assert importer("torch.cuda.synchronize(); copy.tolist()") == [3] * 8


def test_emptied_cache_revokes_the_keys_of_key_for(exporter, importer):
    key = exporter("big = torch.ones(64 << 20, device='cuda'); cic.key_for(big)")
    assert importer("torch.from_dlpack(cic.map(key))[-1].item()", key=key) == 1
    exporter("del big; torch.cuda.empty_cache(); cic.collect()")
    with pytest.raises(cic.RevokedError):
        importer("driver.eventually(lambda: not cic.map(key, 0))", key=key)


def test_pages_move_between_tensors_in_stream_order(exporter, importer):
    key = share(exporter, "torch.zeros(8, 1024, device='cuda', dtype=torch.bfloat16)")
    code = f"""
        local = torch.zeros(8, 1024, device="cuda", dtype=torch.bfloat16)
        pages = dict(local_pages=torch.tensor([0, 1]), remote_pages=np.array([6, 2]))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            {STALL}
            local.fill_(1)
            cic.Transfer.pages("write", key, local, page_size=2048, **pages).post().wait()
    """
    importer(code, key=key)
    assert exporter("tensor[:, -1].tolist()") == [0, 0, 1, 0, 0, 0, 1, 0]


def test_pinned_host_tensor_is_a_local_side(exporter, importer):
    key = share(exporter, "torch.arange(8.0, device='cuda')")
    code = "local = torch.zeros(8).pin_memory(); cic.read(key, local); local.tolist()"
    assert importer(code, key=key) == list(range(8))


def test_hit_and_release_leave_a_graph_capture_alone(exporter, importer):
    code = """
        kept, graph = torch.from_dlpack(cic.map(key)), torch.cuda.CUDAGraph()
        dropped = torch.from_dlpack(cic.map(key))
        with torch.cuda.graph(graph):
            del dropped
            cic.map(key).ptr
            kept.add_(1)
        graph.replay()
        torch.cuda.synchronize()
        del graph, kept
    """
    importer("cic.trim()")  # No earlier mapping is left to close during the capture.
    importer(code, key=share(exporter, "torch.zeros(4, device='cuda')"))
    assert exporter("tensor.tolist()") == [1] * 4


@pytest.mark.parametrize("view", ["[...]", "[1:, ::2].T", "[::-1, ::-3]", "[:0]"])
def test_cupy_array_is_seen_by_both_protocols(cupy, peer, view):
    key = share(cupy, f"cp.arange(24, dtype='int32').reshape(4, 6){view}")
    seen = peer("arrays.interface_values(cic.map(key)).copy()", key=key)
    np.testing.assert_array_equal(seen, cupy("tensor.get()"), strict=True)


@pytest.mark.parametrize("wrap", ["cp.from_dlpack", "cp.asarray"])
def test_cupy_wraps_a_peers_buffer_with_no_copy(cupy, peer, wrap):
    key = peer.share(np.arange(4, dtype=np.int32)).view("int32")
    cupy(f"array = {wrap}(cic.map(key)); array += 1; cp.cuda.Device().synchronize()", key=key)
    assert peer("buffers[-1].read()") == np.arange(1, 5, dtype=np.int32).tobytes()
    with pytest.raises(cic.TimeoutError):
        peer("buffers[-1].revoke(0.2)")
    cupy("del array")
    peer("buffers[-1].revoke()")


def test_cupy_stream_and_device_are_taken_as_they_are(cupy, peer):
    code = """
        with cp.cuda.Stream(non_blocking=True) as stream:
            local = cp.full(4, 9, "uint8")
            cic.write(key, local, stream=stream, device=local.device)
    """
    cupy(code, key=peer.share(bytes(4)))
    assert peer("buffers[-1].read()") == b"\x09" * 4
