"""A call that names no stream follows the work on PyTorch's and CuPy's current ones."""

import pytest

PAGES = "local_pages=[0], remote_pages=[0]"
TRANSFERS = {
    "tensor": "cic.Transfer('write', key, local := full(0))",
    "blocks": "cic.Transfer('write', key, local := full(0), lengths=32)",
    "pages": f"cic.Transfer.pages('write', key[None], (local := full(0))[None], axis=0, {PAGES})",
    "LocalPages": "cic.Transfer.pages("
    f"'write', key[None], cic.LocalPages((local := full(0))[None], axis=0), {PAGES})",
    "pointer": "cic.Transfer('write', key, ((local := full(0)).data_ptr(), 32))",
    "buffer": "cic.Transfer('write', key, it := cic.SharedBuffer(8, 'float32'));"
    "local = it.to_torch()",
}
SLOW_CUPY = """
cp.cuda.Device().synchronize()
with cp.cuda.Stream(non_blocking=True) as stream:
    driver.stall(stream.ptr)
    array.data.memset_async(9, 4)
"""


@pytest.fixture
def owner(torch_peers):
    return torch_peers["default"]


@pytest.mark.parametrize("made_of", TRANSFERS)
def test_each_post_follows_the_current_stream(owner, importer, made_of):
    importer(
        f"transfer = {TRANSFERS[made_of]}; transfer.post().wait()", key=owner.register("full(0)")
    )
    importer("with slow_side_stream(): fill(local, 5); transfer.post().wait(); transfer.close()")
    assert owner("tensor.tolist()") == [5] * 8


def test_each_post_follows_cupys_current_stream(owner, cupy):
    code = "(transfer := cic.Transfer('write', key, array := cp.zeros(4, 'uint8'))).post().wait()"
    cupy(code, key=owner.register("noise(4, dtype=torch.uint8)"))
    cupy(f"{SLOW_CUPY}    transfer.post().wait(); transfer.close()")
    assert owner("tensor.tolist()") == [9] * 4


def test_post_on_another_stream_follows_the_work_from_before_the_transfer(owner, importer):
    code = """
        cic.prefetch(key)
        local = full(0)
        with slow_side_stream():
            transfer = cic.Transfer("write", key, fill(local, 5))
        transfer.post(torch.cuda.Stream()).wait(); transfer.close()
    """
    importer(code, key=owner.register("full(0)"))
    assert owner("tensor.tolist()") == [5] * 8


def test_write_from_pinned_memory_follows_the_copy_that_fills_it(owner, importer):
    code = """
        cic.prefetch(key)
        source, pinned = full(5), torch.zeros(8).pin_memory()
        with slow_side_stream():
            cic.write(key, pinned.copy_(source, non_blocking=True))
    """
    importer(code, key=owner.register("full(0)"))
    assert owner("tensor.tolist()") == [5] * 8


def test_hold_back_holds_the_current_stream(owner, importer):
    code = """
        transfer = cic.Transfer("read", key, local := full(0))
        with slow_side_stream() as slow, torch.cuda.stream(torch.cuda.Stream()):
            transfer.post(slow).hold_back()
            seen = local.tolist()
        transfer.close()
        seen
    """
    assert importer(code, key=owner.register("full(5)")) == [5] * 8


@pytest.mark.parametrize("stream", ["stream", "torch.cuda.default_stream()"])
def test_host_copies_follow_the_current_stream(owner, importer, stream):
    code = f"""
        tensor = (it := cic.map(key)).to_torch()
        with slow_side_stream() as stream, torch.cuda.stream({stream}):
            driver.stall(torch.cuda.current_stream().cuda_stream)
            fill(tensor, 5)
            seen = it.read()
            driver.stall(torch.cuda.current_stream().cuda_stream)
            fill(tensor, 6)
            it.write(b"last")
        torch.cuda.synchronize()
        del it, tensor
        seen
    """
    assert importer(code, key=owner.register("noise(4, dtype=torch.uint8)")) == b"\5" * 4
    assert bytes(owner("tensor.tolist()")) == b"last"


@pytest.mark.parametrize("call", ["(kept := cic.share(it)).keys", "(kept := cic.register(it)).key"])
def test_key_to_a_buffer_follows_the_stream_that_fills_its_array(owner, cupy, importer, call):
    start = "(it := cic.SharedBuffer(4)).write(bytes(4))"
    code = f"{start}\nwith slow_side_stream(): fill(it.to_torch(), 9); key = {call}\nkey"
    assert importer("cic.map(key).read()", key=owner(code)) == b"\x09" * 4
    code = f"{start}; array = it.to_cupy(){SLOW_CUPY}    key = {call}\nkey"
    assert importer("cic.map(key).read()", key=cupy(code)) == b"\x09" * 4
    for process in (owner, cupy):
        process("kept = key = it = array = None")


def test_event_joins_the_current_streams_of_two_processes(owner, importer):
    importer("source, copy = cic.map(key).to_torch(), full(0)", key=owner.register("full(0)"))
    code = """
        event = cic.IpcEvent()
        with slow_side_stream():
            fill(tensor, 5)
            event.record()
        event.to_bytes()
    """
    take = """
        with torch.cuda.stream(torch.cuda.Stream()):
            (event := cic.IpcEvent.from_bytes(handle)).hold_back()
            seen = copy.copy_(source).tolist()
        del source, event
        seen
    """
    assert importer(take, handle=owner(code)) == [5] * 8
