"""CUDA graphs: what they keep alive, and that neither the library nor a peer fails a capture."""

import pytest

import cuda_ipc_cache as cic
import driver
from peers import Peer

MODES = ["global", "thread_local", "relaxed"]
BEGIN = """
    source, target, graph = full(7), full(0), torch.cuda.CUDAGraph()
    (capture := torch.cuda.graph(graph, capture_error_mode=mode)).__enter__()
    target.copy_(source)
    None
"""
END = """
    capture.__exit__(None, None, None)
    graph.replay()
    seen = target.tolist()
    del graph, capture
    seen
"""
DROP_ON_A_THREAD = "(thread := threading.Thread(target=tensors.clear)).start(); thread.join()"
REGIONS = "cic.stats().total.regions"


@pytest.fixture
def client(environment, importer):
    importer("cic.trim(); None")
    client = Peer(environment)
    yield client
    client.kill()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("event", ["close", "exit"])
def test_end_of_a_dropped_tensor_leaves_a_capture_alone(client, importer, event, mode):
    assert importer("cic.map(key).to_torch().tolist()", key=client.share(b"\1\2")) == [1, 2]
    importer(BEGIN, mode=mode)
    client("buffers.pop().close()") if event == "close" else client.kill()
    driver.eventually(lambda: importer(REGIONS) == 0)
    assert importer(END) == [7] * 8


@pytest.mark.parametrize(
    "take",
    [
        "cic.map(key).to_torch()",
        "torch.from_dlpack(cic.map(key))",
        "torch.as_tensor(cic.map(key), device='cuda')",
        "cic.map(key, stream=torch.cuda.current_stream()).to_torch()",
    ],
)
@pytest.mark.parametrize("in_capture", ["made", "dropped", "both"])
def test_graph_keeps_a_tensor_that_its_capture_made_or_dropped(client, importer, take, in_capture):
    code = f"""
        target, graph = torch.zeros(2, dtype=torch.uint8).cuda(), torch.cuda.CUDAGraph()
        tensors = [{take}] if in_capture == "dropped" else []
        with torch.cuda.graph(graph):
            target.copy_((tensors := tensors or [{take}])[0])
            if in_capture != "made":
                del tensors
        tensors = None
    """
    importer(code, key=client.share(b"\1\2"), in_capture=in_capture)
    with pytest.raises(cic.TimeoutError):
        client("buffers[0].revoke(0.4 if slow else 0.05)", slow=in_capture == "both")
    assert importer("graph.replay(); target.tolist()") == [1, 2]
    importer("del graph")
    client("buffers[0].revoke(driver.PATIENCE)")


@pytest.mark.parametrize("in_capture", ["made", "dropped"])
def test_graph_keeps_a_share_and_its_launch_outlasts_it(torch_peers, importer, in_capture):
    sender, live = torch_peers["default"], "cic.stats().shares.live"
    code = """
        target, graph = full(0), torch.cuda.CUDAGraph()
        tensors = [cic.Shared(data).open()] if in_capture == "dropped" else []
        with torch.cuda.graph(graph):
            target.copy_((tensors := tensors or [cic.Shared(data).open()])[0])
            if in_capture == "dropped":
                del tensors
        tensors = None
    """
    data = sender("kept = key = None; bytes(cic.share(tensor := full(3)))")
    importer(code, data=data, in_capture=in_capture)
    importer("cic.SharedBuffer(8).to_torch(); None")  # A drop, which makes any mark that is due.
    assert sender(f"cic.reclaim(); {live}") == 1
    importer("with slow_side_stream(): graph.replay()\ndel graph")
    sender(f"driver.eventually(lambda: {live} == 0); fill(tensor, 0).tolist()")
    assert importer("torch.cuda.synchronize(); target.tolist()") == [3] * 8


def test_graph_keeps_no_tensor_from_outside_its_capture(client, importer):
    code = """
        tensor, graph = cic.map(key).to_torch(), torch.cuda.CUDAGraph()
        target = torch.empty_like(tensor)
        with torch.cuda.graph(graph):
            target.copy_(tensor)
        del tensor
    """
    importer(code, key=client.share(b"\1\2"))
    client("buffers[0].revoke(driver.PATIENCE)")


@pytest.mark.parametrize(
    "stream", ["cp.cuda.Stream(non_blocking=True)", "cp.cuda.Stream(ptds=True)"]
)
def test_cupys_graph_keeps_a_temporary_array(client, cupy, stream):
    code = f"""
        target = cp.zeros(2, "uint8")
        cp.cuda.Device().synchronize()
        with {stream} as stream:
            stream.begin_capture()
            target.data.copy_from_device_async(cic.map(key).to_cupy().data, 2, stream)
            graph = stream.end_capture()
        del stream
    """
    cupy(code, key=client.share(b"\1\2"))
    with pytest.raises(cic.TimeoutError):
        client("buffers[0].revoke(0.4)")
    assert cupy("graph.launch(); target.get().tolist()") == [1, 2]
    cupy("del graph")
    client("buffers[0].revoke(driver.PATIENCE)")


@pytest.mark.parametrize("stream", ["None", "torch.cuda.Stream()"])
def test_drop_on_another_thread_leaves_a_capture_alone(client, importer, stream):
    importer("tensors = [cic.map(key).to_torch()]", key=client.share(b"dropped"))
    importer(BEGIN.replace("(graph,", f"(graph, stream={stream},"), mode="thread_local")
    importer(DROP_ON_A_THREAD)
    with pytest.raises(cic.TimeoutError):
        client("buffers[0].revoke(0.05)")
    importer("kept = graph")
    assert importer(END) == [7] * 8
    client("buffers[0].revoke(driver.PATIENCE)")
    importer("del kept")


def test_drop_just_as_a_capture_begins_leaves_it_alone(client, importer):
    if not importer("hasattr(torch.cuda.CUDAGraph, 'register_capture_start_hook')"):
        pytest.skip("needs a later PyTorch")
    importer("tensors = [cic.map(key).to_torch()]", key=client.share(b"dropped"))
    hook = f"graph.register_capture_start_hook(lambda _: exec({DROP_ON_A_THREAD!r}, globals()))"
    importer(BEGIN.replace("(capture :=", f"{hook}; (capture :="), mode="global")
    assert (importer("tensors"), importer(END)) == ([], [7] * 8)
    client("buffers[0].revoke(driver.PATIENCE)")


@pytest.mark.parametrize(
    "call",
    ["cic.share(target)", "cic.register(target)", "cic.read(key, target)", "transfer.post()"],
)
def test_call_that_cannot_be_captured_is_refused(client, importer, call):
    code = "transfer = cic.Transfer('read', key, full(0)); mapping = cic.map(key)"
    importer(code, key=client.share(bytes(32)))
    importer(BEGIN, mode="global")
    with pytest.raises(cic.InvalidArgumentError, match="capturing"):
        importer(f"{call}; None")
    assert importer("mapping.read()") == bytes(32)
    assert importer(END) == [7] * 8
    importer("del transfer, mapping")


def test_first_tensor_of_a_process_leaves_a_running_capture_alone(client, start_torch):
    importer = start_torch()
    importer(BEGIN, mode="global")
    importer("thread = threading.Thread(target=lambda: cic.map(key, 0).to_torch())")
    importer("thread.start(); thread.join()", key=client.share(b"dropped"))
    assert importer(END) == [7] * 8
    client("buffers[0].revoke(driver.PATIENCE)")
    importer.kill()


@pytest.mark.parametrize(
    "begin",
    [
        "stream.begin_capture()",
        "cp.cuda.runtime.streamBeginCapture(stream.ptr); cic.protect_capture(stream)",
    ],
)
def test_drop_on_another_thread_leaves_cupys_capture_alone(client, cupy, begin):
    code = f"""
        tensors, target = [cic.map(key).to_cupy()], cp.zeros(4, "uint8")
        cp.cuda.Device().synchronize()
        with cp.cuda.Stream(non_blocking=True) as stream:
            {begin}
            {DROP_ON_A_THREAD}
            target.data.memset_async(9, 4, stream)
            stream.end_capture().launch()
            stream.synchronize()
        del stream
        target.get().tolist()
    """
    assert cupy(code, key=client.share(b"dropped")) == [9] * 4
    client("buffers[0].revoke(driver.PATIENCE)")


@pytest.mark.skipif(not driver.IS_REAL, reason="the simulator runs no kernel of PyTorch's")
def test_hit_and_release_leave_a_graph_capture_alone(exporter, importer):
    code = """
        kept, graph = cic.map(key).to_torch(), torch.cuda.CUDAGraph()
        dropped = torch.from_dlpack(cic.map(key))
        with torch.cuda.graph(graph):
            del dropped
            cic.map(key).to_torch()
            kept.add_(1)
        graph.replay()
        torch.cuda.synchronize()
        del graph, kept
    """
    key = exporter("tensor = full(0); (registration := cic.register(tensor)).key")
    importer("cic.trim()")  # No earlier mapping is left to close during the capture.
    importer(code, key=key)
    assert exporter("tensor.tolist()") == [1] * 8
