//! Streams, events, batches, kernels and graph capture.

use std::sync::Barrier;

use cuda_ipc_cache_sim::{Controls, resolve};
use testkit::{allocations, call_at};

use crate::cuda::*;
use crate::story::{Wire, eventually, expect, pair, solo};

/// Blocks a stream until the returned step is called.
pub fn block(stream: u64) -> impl FnOnce() {
    extern "C" fn wait(barrier: &Barrier) {
        barrier.wait();
    }
    let barrier: &Barrier = Box::leak(Box::new(Barrier::new(2)));
    ok!(cuLaunchHostFunc(stream, wait as *const () as usize, barrier));
    || wait(barrier)
}

const IN_STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];

#[test]
fn streams_are_independent_until_an_event_joins_them() {
    solo("", || {
        enter(0);
        let ([first, second], event) =
            ([(); 2].map(|()| get!(cuStreamCreate(1))), get!(cuEventCreate(2)));
        let [a, b, c] = [1, 2, 3].map(|byte| filled(MIB, byte));
        let release = block(first);
        ok!(cuMemcpyAsync(b, a, MIB, first));
        ok!(cuEventRecord(event, first));
        ok!(cuMemcpyAsync(c, b, MIB, second));
        ok!(cuStreamSynchronize(second));
        assert_eq!((byte_at(c), code!(cuEventQuery(event))), (2, 600));
        ok!(cuStreamWaitEvent(second, event, 0));
        ok!(cuMemcpyAsync(c, b, MIB, second));
        ok!(cuStreamDestroy_v2(first));
        release();
        ok!(cuStreamSynchronize(second));
        assert_eq!((byte_at(c), code!(cuEventQuery(event))), (1, 0));
    });
}

#[test]
fn blocking_streams_and_the_legacy_stream_wait_for_each_other() {
    solo("", || {
        enter(0);
        let (stream, event) = (get!(cuStreamCreate(0)), get!(cuEventCreate(2)));
        for (blocked, other) in [(stream, 0), (0, stream), (2, 0)] {
            let release = block(blocked);
            ok!(cuEventRecord(event, other));
            assert_eq!(code!(cuEventQuery(event)), 600);
            release();
            ok!(cuEventSynchronize(event));
        }
    });
}

#[test]
fn a_stream_can_wait_for_a_value_that_another_writes() {
    solo("", || {
        enter(0);
        let ([waiter, writer], word) = ([(); 2].map(|()| get!(cuStreamCreate(1))), filled(8, 0));
        ok!(cuStreamWaitValue32_v2(waiter, word, 2, 0));
        ok!(cuStreamWriteValue32_v2(writer, word, 1, 0));
        ok!(cuStreamSynchronize(writer));
        assert_eq!(code!(cuStreamQuery(waiter)), 600);
        ok!(cuStreamWriteValue64_v2(writer, word, 3, 0));
        eventually(|| code!(cuStreamQuery(waiter)) == 0);
    });
}

#[test]
fn freeing_under_a_queued_copy_is_a_violation_and_a_fault() {
    let machine = solo("", || {
        enter(0);
        let (stream, a, b) = (get!(cuStreamCreate(1)), filled(MIB, 1), filled(MIB, 2));
        Controls::current().pause_streams();
        ok!(cuMemcpyAsync(b, a, MIB, stream));
        ok!(cuMemFree_v2(a));
        Controls::current().resume_streams();
        assert_eq!(code!(cuStreamSynchronize(stream)), 700);
        assert_eq!(code!(cuMemAlloc_v2(&mut 0u64, 1)), 700);
    });
    expect(&machine, &["under a queued or running copy"]);
}

#[test]
fn an_ipc_event_orders_streams_of_two_processes() {
    let exporter = |wire: Wire| {
        enter(0);
        let (stream, event, address, mut handle) =
            (get!(cuStreamCreate(1)), get!(cuEventCreate(6)), filled(1, 1), Opaque::default());
        ok!(cuIpcGetEventHandle(&mut handle, event));
        assert_eq!(code!(cuIpcOpenEventHandle(&mut 0u64, handle)), 201);
        let release = block(stream);
        ok!(cuMemsetD8Async(address, 2, 1, stream));
        ok!(cuEventRecord(event, stream));
        wire.send(handle);
        wire.send(export(address));
        wire.meet();
        release();
        wire.outlive();
    };
    let machine = pair("", exporter, |wire| {
        enter(0);
        let (event, address) = (get!(cuIpcOpenEventHandle(wire.receive())), open(wire.receive()));
        assert_eq!(code!(cuEventQuery(event)), 600);
        ok!(cuStreamWaitEvent(0, event, 0));
        wire.meet();
        assert_eq!(byte_at(address), 2);
    });
    expect(&machine, &[]);
}

#[test]
fn a_batch_with_a_bad_copy_runs_those_before_it() {
    let machine = solo("max_batch=2", || {
        enter(0);
        let (stream, from, to, mut failed) =
            (get!(cuStreamCreate(1)), filled(100, 1), filled(100, 0), 9usize);
        let mut batch = |lens: &[u64], attributes: [u32; 6], stream: u64| {
            let code = code!(cuMemcpyBatchAsync(
                &[to, to + 50, to + 60],
                &[from; 3],
                lens,
                lens.len(),
                &attributes,
                &0usize,
                1,
                &mut failed,
                stream
            ));
            ok!(cuCtxSynchronize());
            (code, failed, byte_at(to))
        };
        assert_eq!(batch(&[10, 10], [0; 6], stream), (1, usize::MAX, 0));
        assert_eq!(batch(&[10, 10], IN_STREAM_ORDER, 0), (1, usize::MAX, 0));
        assert_eq!(batch(&[0, 10], IN_STREAM_ORDER, stream), (1, 0, 0));
        assert_eq!(batch(&[10, 51], IN_STREAM_ORDER, stream), (1, 1, 1));
        assert_eq!(batch(&[10, 10, 10], IN_STREAM_ORDER, stream), (0, 1, 1));
    });
    expect(&machine, &["past the end", "a batch of 3"]);
}

#[test]
fn without_bytes_work_is_validated_and_done_at_once_with_no_allocation() {
    let machine = solo("", || {
        enter(0);
        let (stream, event, from, to) =
            (get!(cuStreamCreate(1)), get!(cuEventCreate(2)), filled(100, 1), filled(100, 0));
        let pinned = get!(cuMemAllocHost_v2(100));
        let [copy, batch, record, query] =
            [c"cuMemcpyAsync", c"cuMemcpyBatchAsync_v2", c"cuEventRecord", c"cuEventQuery"]
                .map(resolve);
        let post = |lens: [u64; 2]| {
            [
                call_at!(copy, to, from, lens[0], stream),
                call_at!(
                    batch,
                    &[to, pinned],
                    &[from; 2],
                    &lens,
                    2,
                    &IN_STREAM_ORDER,
                    &0usize,
                    1,
                    stream
                ),
                call_at!(record, event, stream),
                call_at!(query, event),
            ]
        };
        Controls::current().no_bytes(true);
        assert_eq!(allocations(|| assert_eq!(post([100, 100]), [0; 4])), 0);
        assert_eq!(post([101, 100]), [1, 1, 0, 0]);
        Controls::current().no_bytes(false);
        assert_eq!(byte_at(to), 0);
    });
    expect(&machine, &["past the end"; 2]);
}

const STORE_SEVEN: &std::ffi::CStr = c"
.version 7.0
.target sm_80
.address_size 64
.visible .entry store(.param .u64 target) {
    .reg .b64 %rd<2>;
    .reg .b32 %r<2>;
    ld.param.u64 %rd1, [target];
    mov.u32 %r1, 7;
    st.global.u32 [%rd1], %r1;
    ret;
}";

#[test]
fn a_kernel_reaches_another_gpus_memory_only_with_peer_access() {
    let machine = solo("", || {
        let (peer, near) = (enter(1), filled(4, 0));
        let (_, far) = (enter(2), filled(4, 0));
        enter(0);
        let function = get!(cuModuleGetFunction(get!(cuModuleLoadData(STORE_SEVEN)), c"store"));
        let store = |target: u64| {
            ok!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, &[&target], 0));
            code!(cuCtxSynchronize())
        };
        assert_eq!([(); 2].map(|()| code!(cuCtxEnablePeerAccess(peer, 0))), [0, 704]);
        assert_eq!((store(near), byte_at(near)), (0, 7));
        assert_eq!(store(far), 700);
    });
    expect(&machine, &["a kernel faulted"]);
}

#[test]
fn another_threads_unsafe_call_breaks_a_global_capture_unless_it_is_relaxed() {
    let machine = solo("", || {
        let (context, stream, address) = (enter(0), get!(cuStreamCreate(0)), filled(1, 0));
        let capture_around = |mut mode: u32| {
            ok!(cuStreamBeginCapture_v2(stream, 0));
            ok!(cuMemsetD8Async(address, 1, 1, stream));
            let allocate = move || {
                ok!(cuCtxPushCurrent_v2(context));
                ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
                code!(cuMemAlloc_v2(&mut 0u64, 1))
            };
            (
                std::thread::spawn(allocate).join().unwrap(),
                code!(cuStreamEndCapture(stream, &mut 0u64)),
            )
        };
        assert_eq!([capture_around(2), capture_around(0)], [(0, 0), (900, 901)]);
        assert_eq!(byte_at(address), 0);
        ok!(cuStreamBeginCapture_v2(stream, 2));
        assert_eq!(code!(cuCtxSynchronize()), 900);
        assert_eq!(code!(cuMemsetD8_v2(address, 1, 1)), 906);
    });
    expect(&machine, &["cuMemAlloc_v2 broke", "a context broke", "legacy stream broke"]);
}

#[test]
fn user_object_outlasts_its_graph_and_each_launch() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    extern "C" fn count(calls: &AtomicU32) {
        calls.fetch_add(1, SeqCst);
    }
    solo("", || {
        enter(0);
        let [kept, unkept]: &[AtomicU32; 2] = Box::leak(Box::default());
        let (stream, destructor) = (get!(cuStreamCreate(1)), count as *const () as usize);
        assert_eq!(code!(cuUserObjectCreate(&mut 0u64, kept, destructor, 1, 0)), 1);
        let [first, second] =
            [kept, unkept].map(|it| get!(cuUserObjectCreate(it, destructor, 1, 1)));
        let mut graph = 0u64;
        ok!(cuStreamBeginCapture_v2(stream, 0));
        ok!(cuStreamGetCaptureInfo_v2(stream, &mut 0u32, 0, &mut graph, 0, 0));
        ok!(cuGraphRetainUserObject(graph, first, 1, 1));
        assert_eq!(code!(cuUserObjectRelease(first, 1)), 1, "the reference has moved");
        ok!(cuStreamEndCapture(stream, &mut graph));
        let instance = get!(cuGraphInstantiateWithFlags(graph, 0));
        ok!(cuGraphDestroy(graph));
        let release = block(stream);
        ok!(cuGraphLaunch(instance, stream));
        ok!(cuGraphExecDestroy(instance));
        ok!(cuUserObjectRelease(second, 1));
        eventually(|| unkept.load(SeqCst) == 1);
        assert_eq!(kept.load(SeqCst), 0);
        release();
        eventually(|| kept.load(SeqCst) == 1);
    });
}
