//! Calls on the graphs that the host captures.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::types::RawStream;
use crate::Result;

/// A `CUgraph`.
#[derive(Clone, Copy)]
pub struct RawGraph(usize);

/// The graph that `stream` is being captured into, unless that capture has failed.
pub fn captured_graph(stream: RawStream) -> Result<Option<RawGraph>> {
    const ACTIVE: i32 = 1;
    let (mut status, mut graph) = (0, 0);
    let (id, nodes, count) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the stream is alive, and each pointer is an output or null.
    unsafe { call!(cuStreamGetCaptureInfo_v2(stream, &mut status, id, &mut graph, nodes, count)) }?;
    Ok((status == ACTIVE).then_some(RawGraph(graph)))
}

/// Has a thread of the driver's drop `value` once the graph and its instantiations have been destroyed,
/// and their launches are over. That drop must not block, panic or call the driver. On an error, any
/// thread may drop `value` at once.
pub fn graph_retain<T: Send + 'static>(graph: RawGraph, value: T) -> Result<()> {
    const NO_DESTRUCTOR_SYNC: u32 = 1;
    const MOVE: u32 = 1;
    unsafe extern "C" fn destroy<T>(value: *mut c_void) {
        // SAFETY: it is the box that was made below, and this runs once.
        drop(unsafe { Box::from_raw(value.cast::<T>()) });
    }
    let value = Box::into_raw(Box::new(value)).cast();
    // SAFETY: the object owns the box once it exists, and the graph owns the object's one reference
    // once it has been moved there.
    unsafe {
        let object = get!(cuUserObjectCreate(_, value, destroy::<T>, 1, NO_DESTRUCTOR_SYNC))
            .inspect_err(|_| destroy::<T>(value))?;
        call!(cuGraphRetainUserObject(graph.0, object, 1, MOVE))
            .inspect_err(|_| _ = call!(cuUserObjectRelease(object, 1)))
    }
}
