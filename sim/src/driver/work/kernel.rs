//! PTX modules and kernel launches.

use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::queue::Op;
use super::span::RegionPins;
use crate::abi::{
    ILLEGAL_ADDRESS, INVALID_HANDLE, INVALID_PTX, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Outcome,
    Ptr, require,
};
use crate::driver::Driver;
use crate::driver::context::Context;
use crate::driver::memory::table::{Access, Facts, RegionPin, kind};
use crate::ptx;
use crate::sys::locked;

const HANDLE_BASE: u64 = 0x6000_0000_0000;

#[derive(Default)]
pub struct Modules {
    modules: HashMap<u64, Module>,
    /// Each with its module's handle.
    functions: HashMap<u64, (u64, Arc<ptx::Kernel>)>,
    handles_made: u64,
}

struct Module {
    context_id: u64,
    code: ptx::Module,
}

impl Modules {
    fn next_handle(&mut self) -> u64 {
        self.handles_made += 1;
        HANDLE_BASE + self.handles_made * 16
    }

    fn remove(&mut self, driver: &Driver, is_chosen: impl Fn(u64, &Module) -> bool) -> usize {
        let removed = self.modules.extract_if(|&handle, module| is_chosen(handle, module)).count();
        self.functions.retain(|_, (module, _)| self.modules.contains_key(module));
        driver.resources().modules.sub(removed as u64);
        removed
    }
}

impl Driver {
    pub(in crate::driver) fn drop_modules(&self, context: &Context) {
        locked(&self.modules).remove(self, |_, module| module.context_id == context.id());
    }
}

pub fn load(driver: &Driver, out: Ptr<u64>, image: Ptr<c_char>) -> Outcome {
    let context_id = driver.current()?.id();
    out.check().and(image.check())?;
    let code =
        image.text().ok().and_then(|text| ptx::Module::parse(text).ok()).ok_or(INVALID_PTX)?;
    let mut modules = locked(&driver.modules);
    let handle = modules.next_handle();
    modules.modules.insert(handle, Module { context_id, code });
    driver.resources().modules.add(1);
    out.set(handle)
}

pub fn unload(driver: &Driver, module: u64) -> Outcome {
    require(
        locked(&driver.modules).remove(driver, |handle, _| handle == module) == 1,
        INVALID_HANDLE,
    )
}

pub fn function(driver: &Driver, out: Ptr<u64>, module: u64, name: Ptr<c_char>) -> Outcome {
    let mut modules = locked(&driver.modules);
    let kernel = modules
        .modules
        .get(&module)
        .ok_or(INVALID_HANDLE)?
        .code
        .kernel(name.text()?)
        .ok_or(NOT_FOUND)?;
    let handle = modules.next_handle();
    modules.functions.insert(handle, (module, kernel));
    out.set(handle)
}

/// Memory as a running kernel sees it.
struct View {
    driver: &'static Driver,
    context: &'static Context,
    /// The regions touched so far, by buffer id.
    touched: HashMap<u64, RegionPin>,
    /// A kernel mostly alternates between a table, a source and a destination.
    /// Each comes with whether the kernel may write there.
    recent: [(Facts, bool); 4],
    exporter_died: bool,
}

impl View {
    fn find(&mut self, address: u64) -> Option<(Facts, bool)> {
        let (driver, (region, facts)) = (self.driver, self.driver.locate(address)?);
        let is_peer = |owner: &Context| self.context.peers.load(Relaxed) & 1 << owner.gpu() != 0;
        let is_reachable =
            facts.kind != kind::LEGACY || driver.context(facts.context).is_ok_and(is_peer);
        self.exporter_died = driver.check_exporter(facts.dies_with).is_err();
        if !is_reachable
            || self.exporter_died
            || !region.permits(address, 0, Access::read(1 << self.context.gpu()))
        {
            return None;
        }
        self.touched.entry(facts.buffer_id).or_insert_with(|| region.pin(facts.buffer_id));
        self.recent.rotate_right(1);
        self.recent[0] =
            (facts, region.permits(address, 0, Access::write(1 << self.context.gpu())));
        Some(self.recent[0])
    }
}

// SAFETY: the pointer is to a checked range of memory that the view keeps alive.
unsafe impl ptx::Memory for View {
    fn resolve(&mut self, address: u64, len: usize, is_store: bool) -> Option<*mut u8> {
        let translate = |(facts, is_writable): &(Facts, bool)| {
            let offset = address.checked_sub(facts.start)?;
            (offset.saturating_add(len as u64) <= facts.size && (*is_writable || !is_store))
                .then_some((facts.bytes + offset) as *mut u8)
        };
        self.recent.iter().find_map(translate).or_else(|| translate(&self.find(address)?))
    }
}

#[allow(clippy::too_many_arguments, reason = "the signature is the driver's")]
pub fn launch(
    driver: &'static Driver,
    function: u64,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: u64,
    parameters: Ptr<Ptr<u8>>,
    extra: Ptr<u8>,
) -> Outcome {
    let (current, stream_ref) = (driver.current()?, driver.stream_ref(stream)?);
    let modules = locked(&driver.modules);
    let (module, kernel) = modules.functions.get(&function).cloned().ok_or(INVALID_HANDLE)?;
    if modules.modules[&module].context_id != stream_ref.context.id()
        || current.id() != stream_ref.context.id()
    {
        return Err(driver.misuse(INVALID_HANDLE, "launched a kernel in the wrong context"));
    }
    drop(modules);
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let threads = block.into_iter().fold(1, u32::saturating_mul);
    require(
        !grid.contains(&0)
            && grid_x <= i32::MAX as u32
            && grid_y.max(grid_z) <= 65535
            && (1..=1024).contains(&threads),
        INVALID_VALUE,
    )?;
    require(extra.is_null(), NOT_SUPPORTED)?;
    let sizes = kernel.param_sizes();
    let pointers = if sizes.is_empty() { &[] } else { parameters.slice(sizes.len())? };
    pointers.iter().try_for_each(|pointer| pointer.check())?;
    let moves_bytes = driver.moves_bytes();
    if !moves_bytes && stream_ref.is_idle() {
        return Ok(());
    }
    let values =
        pointers.iter().zip(sizes).map(|(pointer, &size)| pointer.slice(size).map(<[u8]>::to_vec));
    let values = values.collect::<Outcome<Vec<_>>>()?;

    // What a queued kernel will use can only be guessed: whatever its parameters point at.
    let mut pins = RegionPins::default();
    let words =
        values.iter().flat_map(|value| value.as_chunks().0).map(|&word| u64::from_ne_bytes(word));
    words
        .filter_map(|word| driver.locate(word))
        .for_each(|(region, facts)| pins.add(region, &facts));
    let run = move || {
        pins.check(driver)?;
        let mut view = View {
            driver,
            context: stream_ref.context,
            touched: HashMap::new(),
            recent: Default::default(),
            exporter_died: false,
        };
        match moves_bytes.then(|| kernel.run(grid, block, &values, &mut view)) {
            Some(Err(_)) if view.exporter_died => Err(ILLEGAL_ADDRESS),
            Some(Err(why)) => {
                Err(driver.misuse(ILLEGAL_ADDRESS, format_args!("a kernel faulted: {why}")))
            }
            _ => Ok(()),
        }
    };
    stream_ref.submit(Op::Run(Box::new(run))).map(drop)
}
