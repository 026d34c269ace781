//! The rules of graph capture.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::graph::Graph;
use super::stream::StreamRef;
use crate::abi::{
    Code, ILLEGAL_STATE, INVALID_VALUE, Outcome, Ptr, STREAM_CAPTURE_IMPLICIT,
    STREAM_CAPTURE_INVALIDATED, STREAM_CAPTURE_UNSUPPORTED, require,
};
use crate::driver::Driver;
use crate::sys::{self, locked};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

#[derive(Default)]
pub struct Captures {
    any: AtomicBool,
    list: Mutex<Vec<Capture>>,
}

struct Capture {
    origin: u64,
    graph: u64,
    thread: u64,
    mode: u32,
    context: u64,
    is_blocking: bool,
    is_valid: bool,
}

impl Capture {
    /// A capture of a blocking stream puts its context's legacy stream off limits.
    fn blocks(&self, legacy: &StreamRef) -> bool {
        self.is_blocking && self.context == legacy.context.id()
    }
}

impl Captures {
    /// Invalidates the captures that `hit` picks; if there are any, the call fails with `code`.
    #[cold]
    fn invalidate(
        &self,
        driver: &Driver,
        hit: impl Fn(&Capture) -> bool,
        code: Code,
        cause: &str,
    ) -> Outcome {
        let broken = locked(&self.list)
            .iter_mut()
            .filter(|capture| hit(capture))
            .map(|capture| capture.is_valid = false)
            .count();
        if broken == 0 {
            Ok(())
        } else {
            Err(driver.misuse(code, format_args!("{cause} broke a graph capture")))
        }
    }

    #[inline(always)]
    pub fn check_unsafe_call(&self, driver: &Driver, symbol: &str) -> Outcome {
        if !self.any.load(Relaxed) || MODE.get() == RELAXED {
            return Ok(());
        }
        let hit = |capture: &Capture| match capture.thread == sys::thread_id() {
            true => capture.mode != RELAXED,
            false => capture.mode == GLOBAL && MODE.get() == GLOBAL,
        };
        self.invalidate(driver, hit, STREAM_CAPTURE_UNSUPPORTED, symbol)
    }

    /// No mode of capture allows a wait for the whole of its context.
    pub fn check_context_wait(&self, driver: &Driver, context: u64) -> Outcome {
        let hit = |capture: &Capture| capture.context == context;
        self.invalidate(driver, hit, STREAM_CAPTURE_UNSUPPORTED, "waiting for a context")
    }

    #[inline(always)]
    pub(super) fn check_stream(&self, stream_ref: &StreamRef) -> Outcome {
        if self.any.load(Relaxed) { self.check_stream_during_capture(stream_ref) } else { Ok(()) }
    }

    #[cold]
    fn check_stream_during_capture(&self, stream_ref: &StreamRef) -> Outcome {
        if stream_ref.is_legacy() {
            let hit = |capture: &Capture| capture.blocks(stream_ref);
            return self.invalidate(
                stream_ref.driver,
                hit,
                STREAM_CAPTURE_IMPLICIT,
                "using the legacy stream",
            );
        }
        require(
            self.validity(stream_ref.stream.capture.load(Relaxed)) != Some(false),
            STREAM_CAPTURE_INVALIDATED,
        )
    }

    /// Fails a call that no capturing stream supports.
    #[inline(always)]
    pub(super) fn refuse(&self, stream_ref: StreamRef, verb: &str) -> Outcome {
        match stream_ref.stream.capture.load(Relaxed) {
            0 => Ok(()),
            origin => self.break_one(
                stream_ref.driver,
                origin,
                STREAM_CAPTURE_UNSUPPORTED,
                &format!("a stream that was {verb}"),
            ),
        }
    }

    pub(super) fn break_one(
        &self,
        driver: &Driver,
        origin: u64,
        code: Code,
        cause: &str,
    ) -> Outcome {
        self.invalidate(driver, |capture| capture.origin == origin, code, cause)
    }

    /// `None` if the stream began no capture that is under way.
    pub(super) fn validity(&self, origin: u64) -> Option<bool> {
        locked(&self.list)
            .iter()
            .find(|capture| capture.origin == origin)
            .map(|capture| capture.is_valid)
    }

    /// The graph that a stream is being captured into.
    pub(super) fn graph_of(&self, stream_ref: StreamRef) -> Option<u64> {
        let origin = stream_ref.stream.capture.load(Relaxed);
        let list = (origin != 0).then(|| locked(&self.list))?;
        list.iter().find(|capture| capture.origin == origin).map(|capture| capture.graph)
    }

    /// Ends the capture that a stream began, and gives its graph, or zero if it was broken.
    pub(super) fn remove(&self, driver: &Driver, origin: u64) -> Option<u64> {
        let mut list = locked(&self.list);
        let index = list.iter().position(|capture| capture.origin == origin)?;
        self.any.store(list.len() > 1, Relaxed);
        for stream in
            driver.streams.slab.all().filter(|stream| stream.capture.load(Relaxed) == origin)
        {
            stream.capture.store(0, Relaxed);
        }
        let Capture { graph, is_valid, .. } = list.swap_remove(index);
        if !is_valid {
            locked(&driver.graphs).remove(graph);
        }
        Some(if is_valid { graph } else { 0 })
    }
}

pub fn begin(driver: &'static Driver, stream: u64, mode: u32) -> Outcome {
    let stream_ref = driver.find_stream_ref(stream)?;
    require(mode <= RELAXED, INVALID_VALUE)?;
    require(!stream_ref.is_legacy(), STREAM_CAPTURE_UNSUPPORTED)?;
    require(!stream_ref.is_capturing(), ILLEGAL_STATE)?;
    let origin = stream_ref.stream.handle();
    let graph = locked(&driver.graphs).add(Graph::default());
    let mut list = locked(&driver.captures.list);
    list.push(Capture {
        origin,
        graph,
        thread: sys::thread_id(),
        mode,
        context: stream_ref.context.id(),
        is_blocking: stream_ref.is_blocking(),
        is_valid: true,
    });
    stream_ref.stream.capture.store(origin, Relaxed);
    driver.captures.any.store(true, Relaxed);
    Ok(())
}

pub fn end(driver: &'static Driver, stream: u64, out: Ptr<u64>) -> Outcome {
    let origin = driver.find_stream_ref(stream)?.stream.handle();
    let graph = driver.captures.remove(driver, origin).ok_or(ILLEGAL_STATE)?;
    out.set_unless_null(graph);
    require(graph != 0, STREAM_CAPTURE_INVALIDATED)
}

pub fn status(driver: &'static Driver, stream: u64, out: Ptr<u32>) -> Outcome {
    let (stream_ref, captures) = (driver.find_stream_ref(stream)?, &driver.captures);
    if !captures.any.load(Relaxed) {
        return out.set(0);
    }
    let is_blocked = stream_ref.is_legacy()
        && locked(&captures.list).iter().any(|capture| capture.blocks(&stream_ref));
    require(!is_blocked, STREAM_CAPTURE_IMPLICIT)?;
    out.set(
        captures
            .validity(stream_ref.stream.capture.load(Relaxed))
            .map_or(0, |is_valid| if is_valid { 1 } else { 2 }),
    )
}

pub fn exchange_mode(_: &Driver, mode: Ptr<u32>) -> Outcome {
    let wanted = mode.get()?;
    require(wanted <= RELAXED, INVALID_VALUE)?;
    mode.set(MODE.replace(wanted))
}
