//! The only code that calls libcuda: a function table, and one checked wrapper per call.
//!
//! The calls are described at <https://docs.nvidia.com/cuda/cuda-driver-api/>. The `Raw` handles
//! that wrappers take come from the driver, and the type that owns each keeps it alive for the call;
//! wrappers that destroy one, or that make the GPU touch memory, are `unsafe`.

/// Calls a function of the table under the watchdog. Must stand in an `unsafe` block.
macro_rules! call {
    ($name:ident($($arg:expr),* $(,)?)) => {
        match $crate::driver::table().$name {
            Some(function) => $crate::driver::checked(&stringify!($name), || function($($arg),*)),
            None => Err($crate::Error::MissingSymbol { symbol: stringify!($name) }),
        }
    };
}

/// Like `call!`, for a function whose first argument receives the result.
macro_rules! get {
    ($name:ident(_ $(, $arg:expr)* $(,)?)) => {{
        let mut out = Default::default();
        call!($name(&mut out $(, $arg)*)).map(|()| out)
    }};
}

mod device;
mod graph;
mod memory;
mod pool;
mod stream;
mod table;
mod types;

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering, compiler_fence};

pub use device::*;
pub use graph::*;
pub use memory::*;
use parking_lot::Mutex;
pub use pool::*;
pub use stream::*;
use table::Table;
pub use types::*;

use crate::monitor::slot::{self, What};
use crate::{DriverCode, DriverSource, Error, Result, runtime};

static TABLE: AtomicPtr<Table> = AtomicPtr::new(ptr::null_mut());

static VERSION: AtomicI32 = AtomicI32::new(0);

/// Loads and initialises the driver. After a failure another one may be tried.
pub fn start(source: &DriverSource) -> Result<()> {
    let table = Table::load(&source.0)?;
    // No table is ever freed, so an attempt reuses any that is of the same driver.
    static LOADED: Mutex<BTreeMap<Option<usize>, &'static Table>> = Mutex::new(BTreeMap::new());
    let driver = table.cuInit.map(|function| function as usize);
    let kept = *LOADED.lock().entry(driver).or_insert_with(|| Box::leak(Box::new(table)));
    TABLE.store(ptr::from_ref(kept).cast_mut(), Ordering::Release);
    // SAFETY: no pointers are passed.
    match unsafe { call!(cuInit(0)) }.and_then(|()| device_count()) {
        Ok(0) | Err(Error::Driver { code: DriverCode::NO_DEVICE, .. }) => Err(Error::NoDevice),
        Err(Error::Driver { code: DriverCode::STUB_LIBRARY, .. }) => Err(Error::NoDriver {
            reason: "the library found is the toolkit's stub, which is only for linking".into(),
        }),
        // Only a child forked after its parent's `cuInit` gets this from `cuInit` itself.
        Err(Error::Driver { code: DriverCode::NOT_INITIALIZED, .. }) => Err(Error::Forked),
        result => {
            result.and_then(|_| version()).map(|found| VERSION.store(found, Ordering::Relaxed))
        }
    }
}

#[inline(always)]
fn table() -> &'static Table {
    // SAFETY: the pointer is null or from `start`, which leaks it.
    unsafe { TABLE.load(Ordering::Acquire).as_ref() }.expect("the driver is loaded")
}

#[inline(always)]
fn checked(name: What, call: impl FnOnce() -> i32) -> Result<()> {
    runtime::check_not_forked()?;
    let slot = slot::this_thread().call;
    // The call shows before it is allowed, so that exit either waits for it or has barred it.
    slot.begin(name);
    compiler_fence(Ordering::SeqCst);
    if !runtime::may_call_driver() && is_barred(name) {
        slot.end();
        return Err(runtime::why_stopped());
    }
    let code = call();
    slot.end();
    if code == 0 { Ok(()) } else { Err(failure(name, DriverCode(code))) }
}

#[cold]
fn is_barred(name: &str) -> bool {
    // A thread that exit has overtaken still gets its context stack back, and still waits for a copy
    // that it has queued: its lease ends when it returns.
    let finishes = matches!(name, "cuCtxPopCurrent_v2" | "cuStreamSynchronize");
    runtime::driver_is_gone() || (runtime::other_thread_is_exiting() && !finishes)
}

#[inline(never)]
fn failure(call: &'static str, code: DriverCode) -> Error {
    if code != DriverCode::DEINITIALIZED {
        return Error::Driver { call, code };
    }
    if runtime::mark_driver_gone() {
        log::debug!("{call} gave {code}: the driver has shut down, so nothing more is released");
    }
    Error::DriverShutDown
}

/// Asks whether the driver still answers. After `CUDA_ERROR_DEINITIALIZED`, from this call or any
/// other, no wrapper reaches the driver again.
pub fn probe() -> bool {
    !matches!(device_count(), Err(Error::DriverShutDown | Error::ShutDown | Error::Forked))
}

/// Gives something back to the driver from a `Drop`, where a failure can only be logged.
pub fn release(what: &str, give_back: impl FnOnce() -> Result<()>) {
    if !probe() {
        return;
    }
    match give_back() {
        Ok(()) | Err(Error::DriverShutDown | Error::ShutDown) => {}
        // The host has reset or crashed the context, and knows it. The resource went with it.
        Err(error @ Error::Driver { code, .. }) if code.ends_the_context() => {
            log::debug!("{what} went with its context: {error}");
        }
        Err(error) => log::warn!("cannot release {what}: {error}"),
    }
}
