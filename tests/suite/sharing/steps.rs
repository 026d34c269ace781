//! Steps that the stories about sharing have in common.

use cuda_ipc_cache::{Counts, Kind, Limits, Mapping, RegionCache, Registration, RemoteKey, Result};
pub use testkit::VMM;
use testkit::sim::Resources;
use testkit::{Key, Memory, Process, Shared, World, cache, cu, is_real, open_call};

/// The kinds that the driver knows by their address in the exporter.
pub const BY_ADDRESS: [Kind; 3] = [Kind::Legacy, Kind::PoolFd, Kind::PoolFabric];

pub const OUT_OF_MEMORY: i32 = 2;
pub const UNKNOWN: i32 = 999;

/// Plays `story` on the driver under test, and on the simulator again with each of `settings`.
pub fn on_each_side(settings: &[&str], story: impl Fn(&World)) {
    struct Side<'a>(&'a str);
    impl Drop for Side<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() && !self.0.is_empty() {
                eprintln!("that was with the simulator set to {}", self.0);
            }
        }
    }
    for setting in [""].iter().chain(if is_real() { &[] } else { settings }) {
        let _side = Side(setting);
        story(&World::with(&setting.parse().unwrap()));
    }
}

pub fn simulated(settings: &str) -> World {
    World::simulated(&settings.parse().unwrap())
}

/// An exporter, and an importer whose calls the simulator records.
pub fn recorded_pair(world: &World) -> (Process, Process) {
    let (exporter, importer) = world.pair();
    if !is_real() {
        importer.controls().record(true);
    }
    (exporter, importer)
}

/// Checks the global cache's own count, and on the simulator the driver's.
#[track_caller]
pub fn assert_opens(importer: &Process, kind: Kind, opens: u64) {
    assert_eq!(importer.run((), |()| totals(cache()).opens), opens);
    if !is_real() {
        assert_eq!(importer.controls().count(open_call(kind)), opens);
    }
}

/// Leaves out the contexts, which the library keeps once it has used a device.
pub fn without_contexts(has: Resources) -> Resources {
    Resources { primary_retains: [0; _], active_contexts: [0; _], ..has }
}

pub fn share_on(exporter: &Process, kind: Kind, device: usize, len: usize) -> Shared {
    exporter.run((kind, device, len), |(kind, device, len)| {
        Shared::new(Memory::new(kind, device, len), len)
    })
}

// The rest run inside a process.

pub fn register(ptr: u64, len: usize) -> Result<Registration> {
    // SAFETY: each test decides when the memory is freed.
    unsafe { cuda_ipc_cache::register(ptr, len) }
}

/// Registers a part of `memory` for the rest of the process's life.
pub fn key_to(memory: Memory, offset: usize, len: usize) -> Key {
    std::mem::ManuallyDrop::new(register(memory.ptr + offset as u64, len).unwrap()).key().into()
}

pub fn bytes_of(mapping: &Mapping) -> Vec<u8> {
    let mut bytes = vec![0; mapping.len()];
    mapping.read(0, &mut bytes).unwrap();
    bytes
}

/// Maps on device 0 with the global cache, and reads it all.
pub fn bytes_behind(key: &RemoteKey) -> Vec<u8> {
    bytes_of(&cache().map(key, 0).unwrap())
}

pub fn plus_one(bytes: Vec<u8>) -> Vec<u8> {
    bytes.into_iter().map(|byte| byte.wrapping_add(1)).collect()
}

pub fn cache_of(max_regions: usize) -> RegionCache {
    RegionCache::with_limits(Limits { max_regions, ..Limits::default() }).unwrap()
}

pub fn totals(cache: &RegionCache) -> Counts {
    cache.stats().unwrap().total
}

pub fn current_context() -> usize {
    let mut context = 0usize;
    cu!(cuCtxGetCurrent(&mut context));
    context
}

pub fn pointer_attribute(attribute: i32, ptr: u64) -> u64 {
    let mut value = 0u64;
    cu!(cuPointerGetAttribute(&mut value, attribute, ptr));
    value
}

pub fn buffer_id(ptr: u64) -> u64 {
    pointer_attribute(7, ptr)
}
