//! `cuCtxRecordEvent`, which records the work of all a context's streams.

use std::time::Duration;

use testkit::timing::Figure;

use super::capture::{GLOBAL, RELAXED, THREAD_LOCAL, during_capture};
use crate::answer::{Answer, brief};
use crate::busy_kernel::BusyKernel;
use crate::cuda::*;
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

const NO_TIMING: u32 = 2;

pub fn probe() -> Probe {
    Probe::new("Recording a whole context")
        .case("during a capture, in the default mode", |lab| on(lab, GLOBAL, captures))
        .case("during a capture, in relaxed mode", |lab| on(lab, RELAXED, captures))
        .case("watching a capture", |lab| on(lab, RELAXED, watching))
        .exclusive()
        .case("what it covers and costs", |lab| {
            on(lab, GLOBAL, |_| coverage().and_then(|()| cost()))
        })
}

fn on(lab: &Lab, mode: u32, closure: fn(u32) -> Answer) -> Outcome {
    lab.need("CUDA 12.5", |has| (has.version >= 12050).then_some(()))?;
    lab.alone(mode, closure)
}

fn captures(mut mode: u32) -> Answer {
    cuThreadExchangeStreamCaptureMode(&mut mode)?;
    let context = get!(cuCtxGetCurrent(_))?;
    let record = || cuCtxRecordEvent(context, get!(cuEventCreate(_, NO_TIMING))?);
    let both =
        |(call, end): (Answer, Answer)| format!("{}; capture: {}", brief(&call), brief(&end));
    for (name, capture) in
        [("global", GLOBAL), ("thread-local", THREAD_LOCAL), ("relaxed", RELAXED)]
    {
        see(&format!("this thread's {name} capture"), || {
            let stream = get!(cuStreamCreate(_, NON_BLOCKING))?;
            cuStreamBeginCapture_v2(stream, capture)?;
            Ok(both((record(), cuStreamEndCapture(stream, &mut 0))))
        });
        see(&format!("another thread's {name} capture"), || {
            during_capture(capture, record).map(both)
        });
    }
    let earlier = get!(cuEventCreate(_, NO_TIMING))?;
    cuCtxRecordEvent(context, earlier).and_then(|()| cuEventSynchronize(earlier))?;
    see("query an earlier record during another thread's global capture", || {
        during_capture(GLOBAL, || cuEventQuery(earlier)).map(both)
    });
    Ok(())
}

/// The ways to learn of a capture with no harm to it.
fn watching(mut mode: u32) -> Answer {
    const BLOCKING: u32 = 0;
    const PER_THREAD: u64 = 2;
    cuThreadExchangeStreamCaptureMode(&mut mode)?;
    let context = get!(cuCtxGetCurrent(_))?;
    let ask_elsewhere = |stream| {
        let ask = move || {
            cuCtxPushCurrent_v2(context)?;
            let mut status = 0;
            cuStreamIsCapturing(stream, &mut status).map(|()| status != 0)
        };
        std::thread::spawn(ask).join().expect("no panic")
    };
    let [blocking, host] = [BLOCKING, NON_BLOCKING].map(|flags| get!(cuStreamCreate(_, flags)));
    let (blocking, host) = (blocking?, host?);
    for (name, stream) in
        [("blocking", blocking), ("per-thread", PER_THREAD), ("non-blocking", host)]
    {
        cuStreamBeginCapture_v2(stream, GLOBAL)?;
        see(&format!("the legacy stream captures while a {name} one does"), || ask_elsewhere(0));
        see(&format!("end the {name} capture"), || cuStreamEndCapture(stream, &mut 0));
    }
    cuStreamBeginCapture_v2(host, GLOBAL)?;
    let (follower, event) =
        (get!(cuStreamCreate(_, NON_BLOCKING))?, get!(cuEventCreate(_, NO_TIMING))?);
    see("fork a new stream into a capture, and join it at once", || {
        [(host, follower), (follower, host)].into_iter().try_for_each(|(from, to)| {
            cuEventRecord(event, from).and_then(|()| cuStreamWaitEvent(to, event, 0))
        })?;
        cuEventDestroy_v2(event)
    });
    see("another thread sees that stream capturing", || ask_elsewhere(follower));
    see("end the capture", || cuStreamEndCapture(host, &mut 0));
    see("it still sees that stream capturing", || ask_elsewhere(follower));
    Ok(())
}

fn coverage() -> Answer {
    const KERNEL: Duration = Duration::from_secs(1);
    let (context, event) = (get!(cuCtxGetCurrent(_))?, get!(cuEventCreate(_, NO_TIMING))?);
    let (busy, other) = (BusyKernel::load()?, BusyKernel::load()?);
    busy.launch(KERNEL)?;
    see("record while a kernel runs on a non-blocking stream", || cuCtxRecordEvent(context, event));
    see("query the event", || cuEventQuery(event));
    see("later work on another stream ends before that kernel", || {
        other.launch(Duration::ZERO).and_then(|()| cuStreamSynchronize(other.stream))?;
        Ok(cuStreamQuery(busy.stream).is_err())
    });
    other.launch(KERNEL * 2)?;
    cuEventSynchronize(event)?;
    see("query the kernel's stream once the event is done", || cuStreamQuery(busy.stream));
    see("query a stream with later work", || cuStreamQuery(other.stream));
    cuStreamSynchronize(other.stream)?;
    see("record with a NULL context", || cuCtxRecordEvent(0, event));
    see("record with no context current", || {
        std::thread::spawn(move || cuCtxRecordEvent(context, event)).join().expect("no panic")
    });
    see("record an IPC event", || cuCtxRecordEvent(context, get!(cuEventCreate(_, IPC_EVENT))?));
    Ok(())
}

fn cost() -> Answer {
    let (context, event) = (get!(cuCtxGetCurrent(_))?, get!(cuEventCreate(_, NO_TIMING))?);
    let (ptr, mut streams) = (get!(cuMemAlloc_v2(_, 256))?, Vec::new());
    // Each sample has new work on every stream, which a driver cannot pass over as recorded.
    let time = |streams: &[u64], record: &dyn Fn() -> Answer| {
        let sample = |_| {
            streams.iter().try_for_each(|&stream| cuStreamWriteValue32_v2(stream, ptr, 1, 0))?;
            let mut answer = Ok(());
            let time = testkit::timing::nanos(|| answer = record());
            answer.and_then(|()| cuEventSynchronize(event)).map(|()| time)
        };
        Ok(format!("ok [{}]", Figure::of((0..31).map(sample).collect::<Answer<Vec<_>>>()?)))
    };
    for count in [1, 8, 64] {
        while streams.len() < count {
            streams.push(get!(cuStreamCreate(_, NON_BLOCKING))?);
        }
        let record = || cuCtxRecordEvent(context, event);
        see(&format!("the cost with {count} idle streams"), || time(&[], &record));
        see(&format!("the cost with {count} streams in use"), || time(&streams, &record));
    }
    see("the cost of cuEventRecord", || time(&streams[..1], &|| cuEventRecord(event, streams[0])));
    Ok(())
}
