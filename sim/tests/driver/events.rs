//! Events of a whole context, and timed events.

use std::time::Instant;

use cuda_ipc_cache_sim::resolve;
use testkit::call_at;

use crate::cuda::*;
use crate::story::{expect, solo};
use crate::streams::block;

#[test]
fn a_context_event_follows_the_earlier_work_of_every_stream() {
    let machine = solo("", || {
        let (context, event) = (enter(0), get!(cuEventCreate(2)));
        let streams = [0, 2, get!(cuStreamCreate(1))];
        for stream in streams {
            let release = block(stream);
            ok!(cuCtxRecordEvent(context, event));
            let later = get!(cuStreamCreate(1));
            let release_later = block(later);
            assert_eq!(code!(cuEventQuery(event)), 600);
            release();
            ok!(cuEventSynchronize(event));
            release_later();
        }
        assert_eq!(code!(cuCtxRecordEvent(enter(1), event)), 400);
    });
    expect(&machine, &["in another context"]);
}

#[test]
fn a_context_wait_holds_up_all_later_work() {
    solo("", || {
        enter(1);
        let (other, gate) = (get!(cuStreamCreate(1)), get!(cuEventCreate(2)));
        let release = block(other);
        ok!(cuEventRecord(gate, other));
        let (context, old) = (enter(0), get!(cuStreamCreate(1)));
        ok!(cuCtxWaitEvent(context, gate));
        let events = [0, old, get!(cuStreamCreate(1))].map(|stream| {
            let event = get!(cuEventCreate(2));
            ok!(cuEventRecord(event, stream));
            assert_eq!(code!(cuEventQuery(event)), 600);
            event
        });
        release();
        events.into_iter().for_each(|event| ok!(cuEventSynchronize(event)));
    });
}

#[test]
fn context_events_break_even_a_relaxed_capture() {
    let machine = solo("", || {
        let (context, event) = (enter(0), get!(cuEventCreate(2)));
        let stream = get!(cuStreamCreate(1));
        for call in [c"cuCtxRecordEvent", c"cuCtxWaitEvent"] {
            ok!(cuStreamBeginCapture_v2(stream, 2));
            assert_eq!(call_at!(resolve(call), context, event), 900);
            assert_eq!(code!(cuStreamEndCapture(stream, &mut 0u64)), 901);
        }
    });
    expect(&machine, &["broke a graph capture"; 2]);
}

#[test]
fn context_events_need_cuda_12_5() {
    solo("driver_version=12040", || {
        assert!(resolve(c"cuCtxRecordEvent").is_null() && resolve(c"cuCtxWaitEvent").is_null());
    });
}

#[test]
fn elapsed_time_spans_the_work_between_two_timed_events() {
    solo("", || {
        enter(0);
        let [start, end, untimed] = [0, 0, 2].map(|flags| get!(cuEventCreate(flags)));
        let mut ms = 0f32;
        ok!(cuEventRecord(start, 0));
        ok!(cuEventRecord(untimed, 0));
        for never_timed in [end, untimed] {
            assert_eq!(code!(cuEventElapsedTime_v2(&mut ms, start, never_timed)), 400);
        }
        let (began, release) = (Instant::now(), block(0));
        ok!(cuEventRecord(end, 0));
        assert_eq!(code!(cuEventElapsedTime_v2(&mut ms, start, end)), 600);
        let blocked = began.elapsed();
        release();
        ok!(cuEventSynchronize(end));
        ok!(cuEventElapsedTime_v2(&mut ms, start, end));
        assert!(ms >= blocked.as_secs_f32() * 1e3, "{ms} ms, after {blocked:?}");
    });
}
