//! Streams, and the work that they run.

pub mod batch;
pub mod capture;
pub mod context_event;
pub mod copy;
pub mod event;
pub mod graph;
pub mod kernel;
pub mod pitched;
pub mod queue;
pub mod signal;
mod span;
pub mod stream;
pub mod stream_info;
pub mod timing;
pub mod user_object;
