//! Awaiting a transfer.

use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::task::{self, Poll};

use super::{Progress, Transfer};
use crate::Result;
use crate::watchdog::alarm;

/// `(&transfer).await` ends when the last post does, on any executor. One task at a time may wait.
impl<'a> IntoFuture for &'a Transfer {
    type Output = Result<()>;
    type IntoFuture = Completion<'a>;

    fn into_future(self) -> Completion<'a> {
        Completion { transfer: self, sleeper: None }
    }
}

/// The future of a [`Transfer`]'s last post.
#[must_use = "futures do nothing unless they are awaited"]
pub struct Completion<'a> {
    transfer: &'a Transfer,
    sleeper: Option<alarm::Sleeper>,
}

impl Future for Completion<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context) -> Poll<Result<()>> {
        let transfer = self.transfer;
        if transfer.poll()? {
            return Poll::Ready(Ok(()));
        }
        self.sleeper = Some(alarm::Sleeper::new(task.waker().clone()));
        alarm::check(alarm::escalations())?;
        let Some(mut state) = transfer.state.try_lock() else {
            task.waker().wake_by_ref();
            return Poll::Pending;
        };
        if let Progress::Flying(ticket) = &state.progress {
            ticket.wake_on_landing(task.waker());
        }
        if state.progress.poll()? { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}
