//! Turns hangs into reports.
//!
//! Driver calls, waits for peers and transfers are watched; hits are not, and pay nothing. An
//! operation older than [`Config::hang_soft`](crate::Config::hang_soft) is logged once. One older
//! than [`Config::hang_hard`](crate::Config::hang_hard) fails the threads that wait inside the
//! library, is reported to connected peers, and goes to the handler of [`set_handler`].

pub(crate) mod alarm;
pub(crate) mod monitor;
pub(crate) mod slot;
pub(crate) mod wait;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::{PeerId, Result, life};
use slot::{Class, OwnedSlot};

/// One operation that has taken too long.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stuck {
    /// The driver call, the wait or the name of the [`Progress`] loop.
    pub what: String,
    /// The kernel's id of the thread that began it.
    pub thread: i32,
    /// That thread's name.
    pub thread_name: String,
    /// The peer that it concerns.
    pub peer: Option<PeerId>,
    /// For how long it has run, at least.
    pub age: Duration,
}

impl fmt::Display for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { what, thread, thread_name, peer, age } = self;
        write!(f, "{what} has run for {age:.1?} on thread {thread} ({thread_name:?})")?;
        peer.map_or(Ok(()), |peer| write!(f, " for peer {peer}"))
    }
}

/// What the hard tier found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Hang {
    /// These operations of this process are stuck.
    Local(Vec<Stuck>),
    /// A connected process says that it is stuck, or is exiting because another one is.
    Peer {
        /// That process.
        peer: PeerId,
        /// Its own report.
        report: String,
    },
}

impl fmt::Display for Hang {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(stuck) => write!(f, "this process is stuck: {}", crate::error::List(stuck)),
            Self::Peer { peer, report } => write!(f, "peer {peer} reports a hang: {report:?}"),
        }
    }
}

/// Sets the function that the hard tier calls: the place for `MPI_Abort`.
///
/// It runs on a library thread, once for each hang here or in a connected peer. With
/// [`HangAction::Exit`](crate::HangAction::Exit) it has 0.4 s before the process ends.
pub fn set_handler(handler: impl Fn(&Hang) + Send + Sync + 'static) {
    if !life::is(life::FORKED) {
        alarm::set_handler(Arc::new(handler));
    }
}

/// A loop of the host's under the watchdog. It counts as stuck when the time since its last
/// checkpoint passes the limits.
pub struct Progress(OwnedSlot);

impl Progress {
    /// Starts to watch. `name` stands in the reports.
    pub fn new(name: &str) -> Result<Self> {
        crate::cleanup::enter()?;
        let slot = OwnedSlot::new(Class::Other);
        slot.set_label(name);
        slot.begin(&"progress loop");
        Ok(Self(slot))
    }

    /// Says that the loop is alive, and on the calling thread. Ends a pause.
    pub fn checkpoint(&self) {
        if !life::is(life::FORKED) {
            self.0.claim();
            self.0.begin(&"progress loop");
        }
    }

    /// Stops watching until the next checkpoint: call it before a wait that may rightly be long.
    pub fn pause(&self) {
        self.0.end();
    }
}
