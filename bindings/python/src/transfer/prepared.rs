//! A transfer that has not been closed, and the tasks that await it.

use std::future::IntoFuture;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, Wake, Waker};

use cuda_ipc_cache::{RegionCache, Result, Transfer};
use parking_lot::Mutex;

use super::order::Order;
use crate::gil_queue::{self, Owner};
use crate::scripts::Script::Callbacks;

pub struct Prepared {
    pub transfer: Transfer,
    pub cache: RegionCache,
    pub order: Order,
    pub is_posted: AtomicBool,
    pub waiters: Arc<Waiters>,
}

/// The callback of each waiting task. The core takes one waker for them all.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<Owner>>);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let callbacks = std::mem::take(&mut *self.0.lock());
        for callback in callbacks {
            gil_queue::send(move |py| {
                gil_queue::report(py, Callbacks.call(py, "call", (callback.get(),)));
            });
        }
    }
}

impl Prepared {
    pub fn poll_or_call(&self, callback: Owner) -> Result<bool> {
        if self.transfer.poll()? {
            return Ok(true);
        }
        self.waiters.0.lock().push(callback);
        let waker = Waker::from(self.waiters.clone());
        let mut completion = (&self.transfer).into_future();
        match Pin::new(&mut completion).poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => Ok(false),
            Poll::Ready(outcome) => {
                waker.wake();
                outcome.map(|()| true)
            }
        }
    }
}
