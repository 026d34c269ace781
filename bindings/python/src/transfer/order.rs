//! Decides which of the program's work a transfer's copies follow, and which follows them.

use std::sync::Arc;

use cuda_ipc_cache::Milestone;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::producers::Producers;
use crate::args::Arg;
use crate::current::Streams;
use crate::errors::Result;
use crate::stream::{DeviceStream, Handle, Stream};
use crate::wait;

pub struct Order {
    producers: Arc<Producers>,
    /// The GPU that does the copying.
    pub device: usize,
    /// The stream that the transfer was made with, if one was named.
    named: Option<Stream>,
    /// The work that the arrays had when the transfer was made, until a post has followed it.
    earlier: Mutex<Vec<Milestone>>,
}

/// What one post follows.
pub struct Start {
    /// `None` for `NO_STREAM`.
    pub stream: Option<Handle>,
    pub milestones: Vec<Milestone>,
    /// Where those of [`Order::earlier`] begin.
    earlier_from: usize,
}

impl Order {
    /// Notes the work that the arrays have now.
    pub fn new(
        py: Python,
        producers: Arc<Producers>,
        device: usize,
        named: Option<Stream>,
    ) -> Result<Self> {
        let mut order = Self { producers, device, named, earlier: Mutex::default() };
        let (Some(stream), mut streams) = (order.stream(), Streams::new()) else {
            return Ok(order);
        };
        order.producers.add_own_streams(py, &mut streams)?;
        if order.producers.were_taken_earlier {
            order.producers.ask_others(py, stream, &mut streams)?;
        }
        if order.named.is_none() {
            order.producers.add_side_streams(py, device, &mut streams)?;
        }
        streams.retain(|it| *it != DeviceStream { handle: stream, device });
        order.earlier = milestones(py, streams)?.into();
        Ok(order)
    }

    #[inline]
    fn stream(&self) -> Option<Handle> {
        self.named.as_ref().map_or(Some(Handle::LEGACY), |named| named.handle)
    }

    /// For a post on `stream`. With no stream named here or before, it follows the current ones, unless
    /// the transfer `is_new` and so has just noted them.
    #[inline]
    pub fn start(&self, py: Python, stream: Arg, is_new: bool) -> Result<Start> {
        let (handle, mut streams) =
            (stream.map_or(Ok(self.stream()), Stream::handle_of)?, Streams::new());
        if stream.is_none() && self.named.is_none() && !is_new {
            self.producers.ask_others(py, Handle::LEGACY, &mut streams)?;
            self.producers.add_side_streams(py, self.device, &mut streams)?;
        }
        // Each device has its own default stream.
        if let Some(handle @ (Handle::LEGACY | Handle::PER_THREAD)) = handle {
            let others = self.producers.other_devices(self.device);
            others.for_each(|device| streams.push(DeviceStream { handle, device }));
        }
        let mut milestones = milestones(py, streams)?;
        let earlier_from = milestones.len();
        milestones.append(&mut self.earlier.lock());
        Ok(Start { stream: handle, milestones, earlier_from })
    }

    /// Leaves the earlier work, which a failed post was to follow, for the next one.
    pub fn failed(&self, mut start: Start) {
        self.earlier.lock().extend(start.milestones.drain(start.earlier_from..));
    }

    /// The streams that `hold_back(stream)` stands for.
    pub fn followers(&self, py: Python, stream: Arg) -> Result<Streams> {
        let handle = match self.stream().filter(|_| stream.is_none()) {
            Some(own) => own,
            None => Stream::required(stream)?,
        };
        let mut streams = Streams::from_iter([DeviceStream { handle, device: self.device }]);
        if stream.is_none() && self.named.is_none() {
            self.producers.add_side_streams(py, self.device, &mut streams)?;
        }
        Ok(streams)
    }
}

#[inline]
fn milestones(py: Python, streams: Streams) -> Result<Vec<Milestone>> {
    if streams.is_empty() {
        return Ok(Vec::new());
    }
    let note = || streams.into_iter().map(DeviceStream::milestone).collect::<Result<_, _>>();
    Ok(wait::without_gil(py, note)?)
}
