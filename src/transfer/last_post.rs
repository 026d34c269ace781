//! Posts a transfer, and follows that post to its end.

use std::cell::OnceCell;
use std::time::Duration;

use super::plan::{Plan, lease_first};
use super::{Post, Transfer, post};
use crate::completion::{Outcome, PolledGuard, PooledTracker, Submission};
use crate::ctx::AsStream;
use crate::{Error, Mapping, Result, runtime};

pub struct State {
    /// `None` while a post is being made.
    pub plan: Option<Box<Plan>>,
    pub last_post: LastPost,
}

pub enum LastPost {
    NotPosted,
    /// Another thread is in `post`, waiting for an exporter.
    Posting,
    InFlight(PooledTracker),
    Done,
    Failed(Box<Error>),
}

impl LastPost {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        self.poll_with(None)
    }

    #[inline(always)]
    fn poll_with(&mut self, patience: Option<Duration>) -> Result<bool> {
        if let Self::InFlight(tracker) = self {
            let Some(outcome) = tracker.poll(patience) else { return Ok(false) };
            *self = outcome.map_or_else(Self::Failed, |()| Self::Done);
        }
        match self {
            Self::Done => Ok(true),
            Self::Failed(error) => Err(Error::clone(error)),
            Self::Posting => Ok(false),
            _ => Err(Error::InvalidArgument("the transfer has not been posted".into())),
        }
    }
}

impl Transfer {
    /// Leases the keys anew, following any mapping that has moved, and queues the copies.
    ///
    /// Fails with [`Error::InFlight`] until the last post is over. If the driver fails midway, some
    /// copies may run; [`Transfer::wait`] then gives the same error once they are over.
    #[inline]
    pub fn post(&self, post: Post) -> Result<()> {
        self.start(&post).map_err(|error| *error)
    }

    /// The error is boxed, so that success is passed on in a register.
    fn start(&self, post: &Post) -> Outcome {
        runtime::check_not_forked()?;
        let mut state = self.state.lock();
        // The caller may know from a stream that it is over, just as the poller is finding that out.
        let patience = Some(Duration::from_secs(1));
        let is_busy = matches!(state.last_post, LastPost::InFlight(_))
            && matches!(state.last_post.poll_with(patience), Ok(false));
        let Some(mut plan) = state.plan.take_if(|_| !is_busy) else {
            return Err(runtime::check().err().unwrap_or(Error::InFlight).into());
        };
        let mut commit = || -> Result<_, Box<Error>> {
            runtime::check()?;
            let tracker = PooledTracker::new(self.device);
            let mut submission = tracker.begin()?;
            let mut leases = std::mem::take(&mut submission.resources.leases);
            let mapper = (&*self.cache, self.device);
            // Only a post that waits for an exporter reads the clock.
            let started = OnceCell::new();
            let deadline = || *started.get_or_init(|| post.deadline());
            plan.lease(mapper, &mut leases, |keys| {
                unlocked(&mut state, &mut submission, || lease_first(mapper, keys, deadline()))
            })?;
            if leases.iter().any(Mapping::needs_check) || !plan.locals.mappings.is_empty() {
                let check = || plan.touched(self.device)?.make_current(&leases, deadline());
                unlocked(&mut state, &mut submission, check)?;
            }
            plan.locals.check_still_mapped()?;
            // What is there is empty, and owns no memory.
            std::mem::forget(std::mem::replace(&mut submission.resources.leases, leases));
            if self.guard.is_some() {
                submission.resources.guard.clone_from(&self.guard);
            }
            let work = plan.work(self.kernel.is_some())?;
            // SAFETY: `prepare` has its caller's promise, and `kernel_for` has checked the reach.
            unsafe { post.submit(&mut submission, work, self.kernel.as_ref()) }?;
            let queued = submission.commit_watched();
            Ok((tracker, queued))
        };
        let outcome;
        (state.last_post, outcome) = match commit() {
            Ok((tracker, queued)) => (LastPost::InFlight(tracker), queued),
            // So that a wait cannot take the last post's success for this one's.
            Err(error) => (LastPost::Failed(error.clone()), Err(error)),
        };
        state.plan = Some(plan);
        outcome
    }

    /// Whether the last post is over, or its error if it failed. Never waits for the GPU.
    #[inline]
    pub fn poll(&self) -> Result<bool> {
        runtime::check_not_forked()?;
        // A thread that keeps the lock may be stuck in the driver.
        self.state
            .try_lock_for(Duration::from_millis(1))
            .map_or(Ok(false), |mut s| s.last_post.poll())
    }

    /// Waits for the last post. After [`Error::Timeout`] it is still in flight, and may be waited for
    /// again. A transfer whose exporter has died ends with [`Error::PeerGone`].
    #[inline]
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        post::wait_for(timeout, || self.poll())
    }

    /// Makes work queued on `stream` from now on wait for the last post. The host does not wait.
    pub fn hold_back(&self, stream: &impl AsStream) -> Result<()> {
        runtime::check()?;
        match &mut self.state.lock().last_post {
            LastPost::InFlight(tracker) => tracker.hold_back(stream.as_stream()),
            LastPost::Posting => Err(Error::InFlight),
            other => other.poll().map(drop),
        }
    }
}

/// Runs a step of a post that waits for an exporter. Other threads get both locks meanwhile.
#[cold]
fn unlocked<T>(
    state: &mut PolledGuard<State>,
    submission: &mut Submission,
    step: impl FnOnce() -> T,
) -> T {
    state.last_post = LastPost::Posting;
    PolledGuard::unlocked(&mut submission.resources, || PolledGuard::unlocked(state, step))
}
