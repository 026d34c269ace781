//! Which calls need a current context.

use cuda_ipc_cache::Kind;
use testkit::Memory;

use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::{LEN, step};
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("Calls from a thread with no context")
        .case("devices and contexts", |lab| lab.alone((), |()| contexts()))
        .case("legacy memory and pointer queries", |lab| lab.alone((), |()| pointers()))
        .for_kinds("exporting", &Kind::ALL[1..], |lab, kind| {
            lab.need_kind(kind)?;
            lab.alone(
                kind,
                if let Kind::VmmFd | Kind::VmmFabric = kind { export_vmm } else { export_pool },
            )
        })
        .for_kinds("importing", &Kind::ALL, |lab, kind| {
            let pair = lab.pair(kind, LEN)?;
            lab.run(&pair.importer, pair.handle, |handle| {
                handle.open_on(0, &no_context)?.close_with(&no_context)
            })
        })
        .case("IPC events", ipc_events)
        .case("a stream of our own", |lab| lab.alone(true, streams))
        .case("the default stream", |lab| lab.alone(false, streams))
        .case("a batch copy", |lab| lab.need_batches().and_then(|()| lab.alone((), |()| batch())))
}

/// Observes a call on a new thread, which has no context.
fn try_no_context(question: &str, call: &mut (dyn FnMut() -> Answer + Send)) -> Option<()> {
    see(question, || std::thread::scope(|scope| scope.spawn(call).join().expect("no panic")))
}

/// The same for a call that later ones depend on, which is repeated with a context if it fails.
fn no_context(question: &str, call: &mut (dyn FnMut() -> Answer + Send)) -> Answer {
    try_no_context(question, call).map_or_else(call, Ok)
}

fn contexts() -> Answer {
    let context = get!(cuCtxGetCurrent(_))?;
    step!(try_no_context, cuInit(0));
    step!(try_no_context, cuDriverGetVersion(&mut 0));
    step!(try_no_context, cuGetProcAddress_v2(c"cuInit".as_ptr(), &mut 0, 12000, 0, &mut 0));
    step!(try_no_context, cuDeviceGetCount(&mut 0));
    step!(try_no_context, cuDeviceGetUuid_v2(&mut [0; 16], 0));
    step!(try_no_context, cuCtxGetCurrent(&mut 0));
    step!(try_no_context, cuCtxPopCurrent_v2(Some(&mut 0)));
    step!(try_no_context, cuCtxPushCurrent_v2(context));
    step!(try_no_context, cuCtxGetId(context, &mut 0));
    try_no_context("cuCtxGetId of NULL", &mut || cuCtxGetId(0, &mut 0));
    step!(try_no_context, cuDevicePrimaryCtxGetState(0, &mut 0, &mut 0));
    step!(no_context, cuDevicePrimaryCtxRetain(&mut 0, 0))?;
    step!(try_no_context, cuDevicePrimaryCtxRelease_v2(0));
    step!(try_no_context, cuDevicePrimaryCtxReset_v2(0));
    Ok(())
}

fn pointers() -> Answer {
    let ptr = get!(cuMemAlloc_v2(_, LEN))?;
    for attribute in [1, 3, 7, 16] {
        let question = |call| format!("{call}, attribute {attribute}");
        try_no_context(&question("cuPointerGetAttribute"), &mut || {
            cuPointerGetAttribute(&mut [0; 4], attribute, ptr)
        });
        try_no_context(&question("cuPointerGetAttributes"), &mut || {
            let mut value = [0; 4];
            cuPointerGetAttributes(1, &attribute, &&raw mut value, ptr)
        });
    }
    step!(try_no_context, cuMemGetAddressRange_v2(&mut 0, &mut 0, ptr));
    step!(try_no_context, cuIpcGetMemHandle(&mut Opaque::default(), ptr));
    step!(try_no_context, cuMemFree_v2(ptr));
    Ok(())
}

fn export_vmm(kind: Kind) -> Answer {
    let (properties, mut chunk) = (ChunkProperties::new(handle_type(kind), 0), 0);
    step!(try_no_context, cuMemGetAllocationGranularity(&mut 0, &properties, 0));
    step!(no_context, cuMemCreate(&mut chunk, LEN, &properties, 0))?;
    step!(
        try_no_context,
        cuMemExportToShareableHandle(&mut Opaque::default(), chunk, handle_type(kind), 0)
    );
    let ptr = Memory::new(kind, 0, LEN).ptr;
    step!(try_no_context, cuMemRetainAllocationHandle(&mut 0, ptr));
    Ok(())
}

fn export_pool(kind: Kind) -> Answer {
    let (mut pool, stream) = (0, get!(cuStreamCreate(_, NON_BLOCKING))?);
    step!(no_context, cuMemPoolCreate(&mut pool, &PoolProperties::new(handle_type(kind), 0)))?;
    step!(
        try_no_context,
        cuMemPoolExportToShareableHandle(&mut Opaque::default(), pool, handle_type(kind), 0)
    );
    let [first, second] = [(); 2].map(|()| Memory::new(kind, 0, LEN).ptr);
    step!(try_no_context, cuMemPoolExportPointer(&mut Opaque::default(), first));
    try_no_context("cuMemFreeAsync on a stream of our own", &mut || cuMemFreeAsync(first, stream));
    try_no_context("cuMemFreeAsync on the default stream", &mut || cuMemFreeAsync(second, 0));
    Ok(())
}

fn ipc_events(lab: &Lab) -> Outcome {
    let (exporter, importer) = (lab.spawn("exporter")?, lab.spawn("importer")?);
    let handle = lab.run(&exporter, (), |()| {
        let (event, mut handle) = (get!(cuEventCreate(_, IPC_EVENT))?, Opaque::default());
        step!(no_context, cuIpcGetEventHandle(&mut handle, event)).map(|()| handle)
    })?;
    lab.run(&importer, handle, |handle| {
        step!(try_no_context, cuIpcOpenEventHandle(&mut 0, handle));
        Ok(())
    })
}

fn streams(own: bool) -> Answer {
    let (mut stream, mut event, ptr) = (0, 0, get!(cuMemAlloc_v2(_, LEN))?);
    if own {
        step!(no_context, cuStreamCreate(&mut stream, NON_BLOCKING))?;
    }
    step!(no_context, cuEventCreate(&mut event, 2))?;
    step!(try_no_context, cuMemcpyAsync(ptr, ptr + 256, 256, stream));
    step!(try_no_context, cuMemcpyDtoDAsync_v2(ptr, ptr + 256, 256, stream));
    step!(try_no_context, cuEventRecord(event, stream));
    step!(try_no_context, cuStreamWaitEvent(stream, event, 0));
    cuStreamSynchronize(stream)?;
    step!(try_no_context, cuEventQuery(event));
    step!(try_no_context, cuEventDestroy_v2(event));
    // With these bytes zero, no wait below can last.
    Memory::at(ptr, LEN, 0).write(0, &[0; 8]);
    step!(try_no_context, cuStreamWriteValue32_v2(stream, ptr, 0, 0));
    step!(try_no_context, cuStreamWriteValue64_v2(stream, ptr, 0, 0));
    step!(try_no_context, cuStreamWaitValue32_v2(stream, ptr, 0, 0));
    step!(try_no_context, cuStreamWaitValue64_v2(stream, ptr, 0, 0));
    if own {
        step!(try_no_context, cuStreamDestroy_v2(stream));
    }
    Ok(())
}

fn batch() -> Answer {
    let (ptr, stream) = (get!(cuMemAlloc_v2(_, LEN))?, get!(cuStreamCreate(_, NON_BLOCKING))?);
    try_no_context("cuMemcpyBatchAsync", &mut || {
        copy_batch(([ptr], [ptr + 256], [256]), CopyAttributes::in_stream_order(), stream)
    });
    Ok(())
}
