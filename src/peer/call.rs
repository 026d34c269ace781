//! One request on a link, and the wait for its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Condvar;

use super::address;
use super::link::{CallState, Link, LinkStatus};
use super::message::{Answer, Refusal, Request};
use super::secret::{self, Proof};
use crate::driver::OsHandle;
use crate::monitor::alarm;
use crate::monitor::wait::{Deadline, Wait};
use crate::{Error, Handle, Result, runtime};

pub(super) const RETRY_AFTER: Duration = Duration::from_micros(500);
pub(super) const WHAT: &&str = &"waiting for an answer from the peer";

/// An answer, and the handles that came with it.
pub type Answered = (Answer, Option<Handle<OsHandle>>);

/// Its answer's fds count against the link's window until it is dropped.
pub struct Call {
    pub(super) link: Arc<Link>,
    pub(super) id: u64,
    /// The registration or mailbox that it concerns, and what a genuine answer shows.
    pub(super) subject: (u64, Proof),
}

impl Call {
    pub(super) fn new(link: Arc<Link>, subject: (u64, Proof)) -> Self {
        Self { link, id: secret::new_serial(), subject }
    }

    pub(super) fn send(&self, request: Request) {
        self.queue(request);
        self.flush();
    }

    /// Sends what has been queued on its link.
    pub(super) fn flush(&self) {
        self.link.state.lock().window.send_waiting(&self.link.socket);
    }

    pub(super) fn queue(&self, request: Request) {
        let ((serial, expected_proof), answered) = (self.subject, Arc::new(Condvar::new()));
        let (delivery, ring, pages) = Default::default();
        let new = CallState { serial, expected_proof, delivery, answered, ring, pages };
        let mut state = self.link.state.lock();
        state.calls.insert(self.id, new);
        state.window.add(self.id, request);
    }

    /// Closes any fds of an answer that was never taken, and makes room for other requests.
    pub(super) fn forget(&self) {
        let mut state = self.link.state.lock();
        if crate::os::tables::remove_and_shrink(&mut state.calls, &self.id).is_some() {
            state.window.finish(self.id, &self.link.socket);
        }
    }

    pub(super) fn protocol_error(&self) -> Error {
        Error::PeerFailed { peer: self.link.peer, reason: "its answer makes no sense".into() }
    }

    /// Waits for the answer to `request`, which has been queued. `None` if the link was dropped.
    ///
    /// The peer timeout counts only the exporter's silence, so a long queue on a busy link fails
    /// nobody. `limit` is the caller's own.
    pub(super) fn answer(
        &self,
        request: &Request,
        start: Instant,
        limit: Deadline,
    ) -> Result<Option<Answered>> {
        let (link, peer, timeout) = (&self.link, self.link.peer, runtime::config().peer_timeout);
        let failed = |reason: &str| Error::PeerFailed { peer, reason: reason.into() };
        let mut wait = Wait::new(WHAT, peer, Deadline::NEVER);
        let mut state = link.state.lock();
        state.window.send_waiting(&link.socket);
        loop {
            let Some(call) = state.calls.get_mut(&self.id) else { return Ok(None) };
            let Some((answer, handle)) = call.delivery.take().map(|delivery| *delivery) else {
                let answered = call.answered.clone();
                let from =
                    |silent_since: Instant| Deadline::since(silent_since.max(start), timeout);
                wait.deadline = state.window.silent_since.map_or(Deadline::NEVER, from).min(limit);
                match (state.status, &state.hang) {
                    (LinkStatus::Gone, _) => return Err(Error::PeerGone { peer }),
                    (LinkStatus::Dropped, _) => return Ok(None),
                    (_, Some(report)) => return Err(alarm::hung(peer, report.clone())),
                    _ => wait.on(&answered, &mut state).map_err(|error| error.blaming(peer))?,
                }
                continue;
            };
            let Answer::Refused(refusal) = answer else { return Ok(Some((answer, handle?))) };
            return Err(match refusal {
                Refusal::Busy if start.elapsed() >= timeout => failed(
                    "it stayed too busy to answer; it may have too many fds in flight (ulimit -n)",
                ),
                Refusal::Busy => {
                    drop(state);
                    wait.deadline = limit;
                    wait.nap(RETRY_AFTER).map_err(|error| error.blaming(peer))?;
                    state = link.state.lock();
                    state.window.add(self.id, request.clone());
                    state.window.send_waiting(&link.socket);
                    continue;
                }
                Refusal::Revoked => Error::Revoked,
                Refusal::Suspended => Error::Suspended,
                Refusal::User => address::other_user(peer),
                Refusal::Secret => Error::Denied { peer, reason: "it does not know this secret" },
                Refusal::Full => failed("it has reached its limit of importers or grants"),
                Refusal::Failed(reason) => Error::PeerFailed { peer, reason },
            });
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !runtime::is_forked_child() && !runtime::is_exiting() {
            self.forget();
        }
    }
}
