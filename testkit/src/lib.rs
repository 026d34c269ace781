//! Multi-process tests that read as stories, on the simulated or the real driver.
//!
//! A test makes a [`World`], spawns named [`Process`]es in it, and has them run closures. Each is
//! the test's own executable, so a closure that captures nothing crosses as its address; its
//! argument and result cross as bytes, and its panic fails the test.
//!
//! `CIC_TEST_DRIVER=real` switches from the simulator to the real driver. A test that needs what the
//! driver lacks is reported as skipped.

mod child;
pub mod cuda;
pub mod fds;
mod gpu_lock;
mod handles;
mod harness;
mod heap;
mod memory;
mod process;
mod raw;
mod steps;
pub mod timing;
mod wire;
mod world;

pub use child::{Held, hold, serve_if_child};
pub use cuda_ipc_cache_sim as sim;
pub use gpu_lock::GpuUse;
pub use handles::RawHandles;
pub use harness::{BRIEFLY, PATIENCE, PATIENTLY, Test, eventually, exclusive, run, skip};
pub use heap::{allocations, heap_growth};
pub use memory::{HostStream, Memory, VMM};
pub use process::{Ending, Mishap, Pending, Process, Spawn};
pub use raw::{Argument, InContext, must_repeat, repeat_when_out_of_memory, symbol};
pub use steps::{Shared, cache, close_call, connect, open_call, open_fds, pattern, portable_key};
pub use wire::{Key, Wire};
pub use world::{World, driver_label, is_real};

/// 2^20 bytes.
pub const MIB: usize = 1 << 20;
