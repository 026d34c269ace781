//! Which calls wait for a running kernel.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::answer::Answer;
use crate::busy_kernel::BusyKernel;
use crate::cuda::*;
use crate::handles::{LEN, LOCAL_KINDS, step};
use crate::journal::see;
use crate::runner::Probe;

const KERNEL: Duration = Duration::from_secs(1);

pub fn probe() -> Probe {
    Probe::new("Calls while a one-second kernel runs")
        .exclusive()
        .for_kinds("opening and closing", &LOCAL_KINDS, |lab, kind| {
            let pair = lab.pair(kind, LEN)?;
            lab.run(&pair.importer, pair.handle, |handle| {
                let busy = Busy::new()?;
                let around = |question: &str, call: &mut (dyn FnMut() -> Answer + Send)| {
                    busy.time(question, call)
                };
                handle.open_on(0, &around)?.close_with(&around)
            })
        })
        .case("our own memory and context", |lab| lab.alone((), |()| own()))
}

struct Busy {
    kernel: BusyKernel,
    launched: Cell<Option<Instant>>,
}

impl Busy {
    fn new() -> Answer<Self> {
        Ok(Self { kernel: BusyKernel::load()?, launched: Cell::new(None) })
    }

    /// A kernel with most of its time left serves the next call too.
    fn time(&self, question: &str, call: &mut (dyn FnMut() -> Answer + Send)) -> Answer {
        if self.launched.get().is_none_or(|launched| launched.elapsed() > KERNEL / 5) {
            cuStreamSynchronize(self.kernel.stream)?;
            self.kernel.launch(KERNEL)?;
            self.launched.set(Some(Instant::now()));
        }
        let timed = see(question, || {
            let start = Instant::now();
            let time = call().map(|()| start.elapsed())?;
            Ok(format!(
                "{} [{time:.1?}]",
                if time > KERNEL * 3 / 4 { "waits" } else { "does not wait" }
            ))
        });
        // Later calls depend on this one, so if it fails it is repeated with no kernel running.
        timed.map_or_else(
            || cuStreamSynchronize(self.kernel.stream).and_then(|()| call()),
            |_| Ok(()),
        )
    }
}

fn own() -> Answer {
    let (busy, mut ptr) = (Busy::new()?, 0);
    let around = |question, call: &mut (dyn FnMut() -> Answer + Send)| busy.time(question, call);
    step!(around, cuMemAlloc_v2(&mut ptr, LEN))?;
    step!(around, cuMemFree_v2(ptr))?;
    step!(around, cuDevicePrimaryCtxRetain(&mut 0, 0))?;
    around("a release that is not the last", &mut || cuDevicePrimaryCtxRelease_v2(0))?;
    around("the last release", &mut || cuDevicePrimaryCtxRelease_v2(0))?;
    enter(0)?;
    Busy::new()?.time("cuDevicePrimaryCtxReset_v2", &mut || cuDevicePrimaryCtxReset_v2(0))
}
