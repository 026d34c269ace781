//! User objects: counted references to the host's resources, which graphs can hold.

use std::collections::HashMap;
use std::sync::Arc;

use crate::abi::{INVALID_VALUE, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::sys::{self, locked};

const HANDLE_BASE: u64 = 0x6900_0000_0000;
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

pub type Destructor = Option<unsafe extern "C" fn(u64)>;

/// Its destructor runs on a thread of the driver's, some time after the last reference has gone.
pub struct UserObject {
    destructor: unsafe extern "C" fn(u64),
    data: u64,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let Self { destructor, data } = *self;
        _ = std::thread::Builder::new().name("cuda-sim-object".into()).spawn(move || {
            sys::block_signals();
            // SAFETY: the caller passed the function with the data that it takes.
            unsafe { destructor(data) }
        });
    }
}

/// The objects to which the host has references, with their number.
#[derive(Default)]
pub struct UserObjects {
    owned: HashMap<u64, (Arc<UserObject>, u32)>,
    made: u64,
}

impl UserObjects {
    /// Takes `count` references from the host.
    fn take(&mut self, handle: u64, count: u32) -> Outcome<Arc<UserObject>> {
        let (object, owned) = self.owned.get_mut(&handle).ok_or(INVALID_VALUE)?;
        *owned = owned.checked_sub(count).ok_or(INVALID_VALUE)?;
        let object = object.clone();
        if *owned == 0 {
            self.owned.remove(&handle);
        }
        Ok(object)
    }
}

fn check_count(count: u32) -> Outcome {
    require((1..=i32::MAX as u32).contains(&count), INVALID_VALUE)
}

pub fn create(
    driver: &Driver,
    out: Ptr<u64>,
    data: u64,
    destructor: Destructor,
    count: u32,
    flags: u32,
) -> Outcome {
    out.check().and(check_count(count))?;
    let destructor = destructor.filter(|_| flags == NO_DESTRUCTOR_SYNC).ok_or(INVALID_VALUE)?;
    let objects = &mut locked(&driver.graphs).user_objects;
    objects.made += 1;
    let handle = HANDLE_BASE + objects.made * 16;
    objects.owned.insert(handle, (Arc::new(UserObject { destructor, data }), count));
    out.set(handle)
}

pub fn release(driver: &Driver, handle: u64, count: u32) -> Outcome {
    check_count(count)?;
    locked(&driver.graphs).user_objects.take(handle, count).map(drop)
}

pub fn retain_in_graph(
    driver: &Driver,
    graph: u64,
    handle: u64,
    count: u32,
    flags: u32,
) -> Outcome {
    check_count(count).and(require(flags <= MOVE, INVALID_VALUE))?;
    let mut graphs = locked(&driver.graphs);
    graphs.get(graph, false)?;
    let object = graphs.user_objects.take(handle, if flags == MOVE { count } else { 0 })?;
    graphs.get(graph, false).map(|graph| graph.retained.push(object))
}
