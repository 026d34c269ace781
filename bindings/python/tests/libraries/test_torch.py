"""PyTorch's tensors between processes, on its default allocator and on expandable segments."""

import pytest

import cuda_ipc_cache as cic

WRAPS = [
    "it.to_torch()",
    "torch.from_dlpack(it)",
    "torch.as_tensor(it, device='cuda')",
]


def values(importer, key):
    return importer("cic.map(key).to_torch().tolist()", key=key)


@pytest.mark.parametrize(
    "expression",
    [
        "noise(3, 5)",
        "noise(3, 5, dtype=torch.bfloat16)",
        "noise(4, 4, dtype=torch.float8_e4m3fn)",
        "noise(4, 4, dtype=torch.float8_e5m2).t()",
        "noise(4, 4, dtype=torch.float4_e2m1fn_x2)",
        "noise(3, dtype=torch.complex64)",
        "noise(9, dtype=torch.bool)",
        "noise(3, 5).requires_grad_()[1:]",
        "torch.nn.Linear(4, 4).cuda().weight",
        "noise(6, 8)[1::2, 2:7].t()",
        "noise(5).expand(3, 5)",
        "noise(4)[2]",
        "noise(0, 3)",
        "noise(11 << 20)[5::1021]",  # Three chunks of an expandable segment.
    ],
)
def test_importer_sees_the_same_tensor(exporter, importer, expression):
    key = exporter.register(expression)
    assert key.nbytes == 0 or key.kind.startswith(exporter.kind)
    for wrap in WRAPS[:2]:
        assert importer(f"it = cic.map(key); describe({wrap})", key=key) == exporter(
            "describe(tensor)"
        )
    importer("del it")
    exporter("registration.revoke()")


@pytest.mark.parametrize("wrap", WRAPS)
def test_wrapped_tensor_is_a_view_that_holds_its_lease(exporter, importer, wrap):
    key = exporter.register("full(0)")
    importer(f"it = cic.map(key); view = {wrap}[4:]; del it; fill(view, 2).tolist()", key=key)
    assert exporter("tensor.tolist()") == [0] * 4 + [2] * 4
    with pytest.raises(cic.TimeoutError):
        exporter("registration.revoke(0.02)")
    importer("del view")
    exporter("registration.revoke()")


REPLACEMENTS = [
    "module.cpu()",
    "tensor.data = full(5)",
    "tensor.set_()",
    "torch.utils.swap_tensors(tensor, torch.nn.Parameter(full(5), False))",
]
FROZEN = """
torch.cuda.empty_cache()
module = torch.nn.ParameterList([torch.nn.Parameter(full(1), requires_grad=False)])
tensor = module[0]
"""
REUSE = "others = [full(9) for _ in range(32)]"


@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_registration_keeps_the_storage_exactly_until_it_ends(exporter, importer, replace):
    key = exporter(f"{FROZEN}registration = cic.register(tensor); registration.key")
    exporter(f"{replace}; {REUSE}")
    assert values(importer, key) == [1] * 8
    allocated = "torch.cuda.memory_allocated()"
    assert exporter(f"before = {allocated}; registration.revoke(); before - {allocated}") == 512


@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_transfer_keeps_the_storage_of_its_local_tensor(exporter, importer, replace):
    key = exporter.register("full(0)")
    importer(f"{FROZEN}transfer = cic.Transfer('write', key, tensor)", key=key)
    importer(f"{replace}; {REUSE}; transfer.post().wait(); transfer.close()")
    assert exporter("tensor.tolist()") == [1] * 8


def test_storage_cannot_be_resized_until_its_last_user_ends(exporter, importer):
    key, resize = exporter.register("full(1)"), "tensor.untyped_storage().resize_(0).nbytes()"
    exporter("transfer = cic.Transfer('read', key, tensor[4:], lengths=4)", key=key)
    for end in ("transfer.close()", "registration.revoke()"):
        with pytest.raises(cic.BusyError, match="revoke"):
            exporter(resize)
        assert values(importer, key) == [1] * 8
        exporter(end)
    assert exporter(resize) == 0
    code = f"for _ in range(100): tensor = full(0); cic.read(key, tensor); {resize}"
    importer(code, key=exporter.register("full(1)"))


@pytest.mark.parametrize("keep", ["cic.register(tensor)", "cic.share(tensor)"])
@pytest.mark.parametrize(
    "resize",
    [
        "tensor[:].resize_(1 << 12)",
        "torch.zeros(1 << 12, out=tensor[:0])",
        "torch.UntypedStorage.resize_(tensor.untyped_storage(), 0)",
        "torch.ops.inductor.resize_storage_bytes_(tensor, 0)",
    ],
)
def test_pytorch_itself_cannot_resize_a_storage_in_use(exporter, importer, keep, resize):
    code = f"tensor = full(1); kept = {keep}; kept.key if hasattr(kept, 'key') else kept.keys"
    key, before = exporter(code), exporter("tensor.data_ptr()")
    with pytest.raises(RuntimeError, match="not resizable"):
        exporter(f"{resize}; None")
    exporter(REUSE)
    assert values(importer, key) == [1] * 8
    exporter("del kept; driver.eventually(tensor.untyped_storage().resizable)")
    assert exporter(f"{resize}; tensor.untyped_storage().data_ptr()") != before


@pytest.mark.parametrize("order", ["012", "210", "102"])
def test_storage_is_resizable_again_after_its_last_user(importer, order):
    code = """
        storage = (tensor := full(1)).untyped_storage()
        users = [cic.register(tensor) for _ in order]
        state = lambda: (storage.resizable(), "resize_" in vars(storage))
        [users[int(at)].revoke() or state() for at in order]
    """
    assert importer(code, order=order) == [(False, True), (False, True), (True, False)]


@pytest.mark.parametrize("call", ["cic.register(view)", "cic.share(view)", "cic.read(key, view)"])
def test_tensor_that_has_outgrown_its_storage_is_refused(importer, call):
    key = importer.register("full(1)")
    with pytest.raises(RuntimeError, match="not resizable"):
        importer("view = tensor[1:]; view.resize_(8)")
    with pytest.raises(cic.InvalidArgumentError, match="storage has only 32 bytes"):
        importer(call, key=key)


@pytest.mark.parametrize(
    "pinned", ["torch.zeros(8).pin_memory()", "torch.zeros(8, pin_memory=True)"]
)
def test_pinned_tensor_in_use_cannot_move_to_shared_memory(exporter, importer, pinned):
    code = f"""
        was_resizable = (tensor := {pinned}).untyped_storage().resizable()
        transfers = [cic.Transfer("read", key, tensor) for _ in range(2)]
    """
    importer(code, key=exporter.register("full(1)"))
    for _ in range(2):
        with pytest.raises(cic.BusyError, match="shared memory"):
            importer("tensor.share_memory_(); None")
        importer("with transfers.pop(0) as transfer: transfer.post()")
    assert importer("tensor.untyped_storage().resizable() == was_resizable")
    assert importer("tensor.share_memory_().tolist()") == [1] * 8


def test_storage_that_was_not_resizable_stays_so(exporter):
    code = """
        tensor = cic.SharedBuffer(8).to_torch()
        cic.register(tensor).revoke()
        tensor.untyped_storage().resizable()
    """
    assert exporter(code) is False


@pytest.mark.parametrize("wrap", [*WRAPS[:2], "cic.Shared(data).open()"])
def test_no_call_writes_to_a_tensor_of_a_read_only_key(exporter, importer, wrap):
    code = """
        tensor = full(1)
        kept = cic.register(tensor, readonly=True), cic.register(full(2, 4))
        *[it.key for it in kept], bytes(cic.share(tensor, readonly=True))
    """
    frozen, source, data = exporter(code)
    importer(f"it = cic.map(key); view = {wrap}[4:]; del it", key=frozen, source=source, data=data)
    pages = "local_pages=[0], remote_pages=[0]"
    for call in (
        "cic.read(source, view)",
        "cic.Transfer('read', source, view, lengths=4)",
        f"cic.Transfer.pages('read', source, cic.LocalPages(view, axis=0), {pages})",
        "cic.write((kept := cic.register(view)).key, full(3, 4))",
        "cic.write((kept := cic.share(view)).keys, full(3, 4))",
    ):
        with pytest.raises(cic.InvalidArgumentError, match="read-only"):
            importer(call)
    importer("view = kept = None; cic.reclaim()")
    assert exporter("cic.cancel_unopened(); del kept; tensor.tolist()") == [1] * 8
    writable = exporter.register("tensor")
    importer("cic.read(key, cic.map(key).to_torch())", key=writable)


def test_tensor_may_hold_its_own_registration(exporter):
    code = """
        tensor = full(1)
        tensor.registration, before = cic.register(tensor), torch.cuda.memory_allocated()
        del tensor
        before - torch.cuda.memory_allocated()
    """
    assert exporter(code) == 512


@pytest.mark.parametrize(
    ("expression", "error", "reason"),
    [
        ("noise(4, dtype=torch.complex64).conj()", cic.InvalidArgumentError, "resolve_conj"),
        ("noise(4, dtype=torch.complex64).conj().imag", cic.InvalidArgumentError, "resolve_neg"),
        ("torch.ones(4)", cic.NotShareableError, "ordinary host memory"),
        ("torch.ones(4).pin_memory()", cic.NotShareableError, "pinned host memory"),
        ("torch.ones(4).to_sparse()", NotImplementedError, "storage"),
        ("torch.ones(4, device='meta')", Exception, "meta"),
    ],
)
def test_tensor_whose_values_are_not_in_gpu_memory_is_refused(importer, expression, error, reason):
    with pytest.raises(error, match=reason):
        importer.register(expression)


def test_negative_strides_are_refused(importer):
    key = importer.register("full(1)").view("float32", [8], [-4], 28)
    with pytest.raises(BufferError, match="negative strides"):
        values(importer, key)


@pytest.mark.parametrize(
    "share", ["(kept := cic.share(tensor).keys)", "(kept := cic.register(tensor)).key"]
)
def test_key_waits_for_the_current_stream(exporter, importer, share):
    code = f"""
        tensor = full(0)
        with slow_side_stream():
            fill(tensor, 5)
            key = {share}
        key
    """
    assert values(importer, exporter(code)) == [5] * 8


@pytest.mark.parametrize(
    "stream",
    [
        "stream",
        "torch.Stream(stream.stream_id, stream.device_index, stream.device_type)",
    ],
)
def test_key_waits_for_a_named_stream(exporter, importer, stream):
    code = f"""
        tensor = full(0)
        with slow_side_stream() as stream:
            fill(tensor, 5)
        (registration := cic.register(tensor, stream={stream})).key
    """
    assert values(importer, exporter(code)) == [5] * 8


def test_lease_outlasts_the_tensor_and_its_work_on_a_side_stream(exporter, importer):
    code = """
        tensor, copy = cic.map(key).to_torch(), full(0)
        with slow_side_stream():
            copy.copy_(tensor)
        del tensor
    """
    importer(code, key=exporter.register("full(3)"))
    exporter("registration.revoke(); fill(tensor, 0).tolist()")
    assert importer("torch.cuda.synchronize(); copy.tolist()") == [3] * 8


def test_emptied_cache_revokes_the_keys_of_key_for(exporter, importer):
    key = exporter("big = torch.empty(64 << 20, device='cuda'); cic.key_for(big.data_ptr(), 4)")
    importer("cic.prefetch(key)", key=key)
    exporter("del big; torch.cuda.empty_cache(); cic.collect()")
    with pytest.raises(cic.RevokedError):
        importer("driver.eventually(lambda: not cic.map(key, 0))", key=key)


@pytest.mark.parametrize("stream", ["None", "torch.cuda.Stream()"])
def test_pages_move_after_the_local_tensors_current_stream(exporter, importer, stream):
    zeros = "torch.zeros(8, 1024, dtype=torch.bfloat16).cuda()"
    code = f"""
        local, pages = {zeros}, dict(local_pages=torch.tensor([0, 1]), remote_pages=[6, 2])
        cic.prefetch(key)
        fill(local, 0)
        with slow_side_stream():
            fill(local, 1)
            transfer = cic.Transfer.pages(
                "write", key, local, page_size=2048, stream={stream}, **pages
            )
        transfer.post().wait()
    """
    importer(code, key=exporter.register(zeros))
    assert exporter("tensor.cpu()[:, -1].tolist()") == [0, 0, 1, 0, 0, 0, 1, 0]


def test_pinned_host_tensor_is_a_local_side(exporter, importer):
    code = "local = torch.zeros(8).pin_memory(); cic.read(key, local); local.tolist()"
    assert importer(code, key=exporter.register("full(4)")) == [4] * 8


def test_pytorch_with_no_exchange_api_and_unknown_storages_works_alike(start_torch, importer):
    old = start_torch()
    old("del torch.Tensor.__dlpack_c_exchange_api__; cic._storages.resizable_offset = lambda: None")
    for expression in ("noise(4, 4, dtype=torch.float8_e5m2).t()", "noise(4).requires_grad_()"):
        key = old.register(expression)
        assert importer("describe(cic.map(key).to_torch())", key=key) == old("describe(tensor)")
    test_key_waits_for_the_current_stream(old, importer, "(kept := cic.share(tensor).keys)")
    test_registration_keeps_the_storage_exactly_until_it_ends(old, importer, "tensor.set_()")
    test_storage_cannot_be_resized_until_its_last_user_ends(old, importer)


@pytest.mark.parametrize(
    ("allocator", "cure"),
    [
        ("backend:cudaMallocAsync", "remove backend:cudaMallocAsync"),
        ("expandable_segments:True", "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"),
    ],
)
def test_unshareable_allocator_names_cures_that_work(start_torch, importer, allocator, cure):
    exporter = start_torch(allocator, ipc="0")
    with pytest.raises(cic.NotShareableError, match=f"copy it into a SharedBuffer.*{cure}"):
        exporter.register("full(6)")
    code = "cic.share(cic.SharedBuffer(tensor.shape, tensor.dtype).to_torch().copy_(tensor))"
    assert importer("cic.Shared(data).open().tolist()", data=exporter(f"bytes({code})")) == [6] * 8


@pytest.mark.parametrize("wrap", WRAPS)
def test_memory_of_another_gpu_is_wrapped_in_place(two_gpus, exporter, importer, wrap):
    key = exporter.register("full(0, device='cuda:1')")
    code = f"it = cic.map(key, 0); view = fill({wrap}, 2); view.tolist(); view.device.index"
    assert importer(code, key=key) == 0
    assert exporter("tensor.tolist()") == [2] * 8
    importer("del it, view")
