//! Streams, and the work that they run.

pub mod batch;
pub mod capture;
pub mod copy;
pub mod event;
pub mod kernel;
pub mod queue;
pub mod signal;
mod span;
pub mod stream;
