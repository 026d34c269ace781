//! Keeps memory for as long as a graph that may use it lives.

use std::sync::Arc;

use super::{AsStream, ExpectedCapture};
use crate::scheduler::Queue;
use crate::{Result, cleanup, driver, runtime};

/// If `stream` is capturing a graph on `device`, keeps a reference to `memory` until that graph and its
/// instantiations have been destroyed and their launches are over. Returns whether it does.
///
/// A library thread drops the reference. If that calls `release_after_all_work`, the mark is put off as
/// it is during a capture.
pub fn keep_for_graph<T: Send + Sync + 'static>(
    stream: &impl AsStream,
    device: usize,
    memory: &Arc<T>,
) -> Result<bool> {
    cleanup::enter()?;
    let stream = stream.as_stream().raw();
    if stream.is_legacy() {
        return Ok(false);
    }
    let graph = match driver::captured_graph(stream) {
        // A default stream is the current context's, and there may be none.
        Err(_) if stream.is_default() => None,
        graph => graph?,
    };
    let Some(graph) = graph else { return Ok(false) };
    driver::graph_retain(graph, Kept { device, memory: Some(memory.clone()) }).map(|()| true)
}

/// Moves its drop from the driver's thread, which must not call the driver, to one of the library's.
struct Kept {
    device: usize,
    memory: Option<Arc<dyn Send + Sync>>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        let (device, memory) = (self.device, self.memory.take());
        if !runtime::may_call_driver() {
            return std::mem::forget(memory);
        }
        Queue::Drop(device).run(move || {
            // A new capture often follows the end of a graph.
            let _expected = ExpectedCapture::new(device);
            drop(memory);
        });
    }
}
