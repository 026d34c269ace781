//! Loads and launches the copy kernels: one for lists of blocks, and one for strided arrays.

use std::ffi::CStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::plan::{Copies, Work};
use super::table::{KernelDescriptor, Launch, TILE};
use super::table_pool::TablePool;
use crate::cleanup::{self, Teardown};
use crate::completion::KernelResources;
use crate::ctx::Context;
use crate::driver::{self, RawFunction, RawModule, RawStream};
use crate::monitor::wait::{Deadline, Wait};
use crate::scheduler::Queue;
use crate::{PeerId, Result, runtime};

const BLOCKS_PTX: &CStr = c_text(concat!(include_str!("../../kernel/copy_blocks.ptx"), "\0"));
const STRIDED_PTX: &CStr = c_text(concat!(include_str!("../../kernel/copy_strided.ptx"), "\0"));

const fn c_text(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the PTX holds a NUL"),
    }
}

/// The threads in a thread block of either kernel.
const THREADS: u32 = 256;
const WARPS: u64 = THREADS as u64 / 32;
/// Enough to fill a large GPU. The block kernel's warps share out whatever there is beyond them.
const MAX_BLOCKS_GRID: u64 = 528;
/// A thread block of the strided kernel copies as few tiles as this allows. Short thread blocks let
/// the host's own kernels in sooner.
const MAX_STRIDED_GRID: u64 = 4224;

/// Both kernels, loaded in one context.
pub struct Kernel {
    blocks: Function,
    strided: Function,
    pub context: Arc<Context>,
    tables: TablePool,
}

/// A kernel, and the module that holds it.
struct Function {
    raw: RawFunction,
    module: RawModule,
    context: Arc<Context>,
}

/// A context in which a load has been tried, and what came of it.
type Tried = (Arc<Context>, Option<Arc<Kernel>>);

static KERNELS: LazyLock<Mutex<Vec<Tried>>> = LazyLock::new(|| {
    cleanup::join(&Kernels);
    Mutex::default()
});

/// A load in the background.
struct Load {
    context: Arc<Context>,
    /// False once the device has been released.
    is_wanted: bool,
}

static LOADS: Mutex<Vec<Load>> = Mutex::new(Vec::new());

impl Kernel {
    /// `None` if the driver cannot load it.
    pub fn of(context: &Arc<Context>) -> Option<Arc<Self>> {
        if let Some(known) = Self::tried_in(context) {
            return known;
        }
        let loaded = Self::load(context).map(Arc::new);
        if let Err(error) = &loaded
            && runtime::is_running()
        {
            log::warn!("the copy kernel does not load, so the batch call is used: {error}");
        }
        let mut kernels = KERNELS.lock();
        if runtime::is_running() {
            kernels.push((context.clone(), loaded.clone().ok()));
        }
        loaded.ok()
    }

    /// Never waits. The first call starts the load, which may take the driver half a second.
    pub fn if_loaded(context: &Arc<Context>) -> Option<Arc<Self>> {
        if let Some(known) = Self::tried_in(context) {
            return known;
        }
        let mut loads = LOADS.lock();
        if runtime::is_running() && loads.iter().all(|load| load.context.id != context.id) {
            loads.push(Load { context: context.clone(), is_wanted: true });
            drop(loads);
            let context = context.clone();
            Queue::Load(context.ordinal).run(move || {
                drop(Self::of(&context));
                let is_own = |load: &mut Load| load.context.id == context.id;
                let load = LOADS.lock().extract_if(.., is_own).next();
                if load.is_some_and(|load| !load.is_wanted) {
                    Kernels.forget(Some(context.ordinal));
                }
            });
        }
        None
    }

    /// What came of an earlier load.
    fn tried_in(context: &Context) -> Option<Option<Arc<Self>>> {
        let kernels = KERNELS.lock();
        kernels.iter().find(|(tried, _)| tried.id == context.id).map(|(_, known)| known.clone())
    }

    fn load(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        Ok(Self {
            blocks: Function::load(context, BLOCKS_PTX, c"cic_copy_blocks")?,
            strided: Function::load(context, STRIDED_PTX, c"cic_copy_strided")?,
            context: context.clone(),
            tables: TablePool::default(),
        })
    }

    /// Puts in `keep` what the launch needs besides the ranges.
    ///
    /// # Safety
    /// The kernel's context is current and can reach every range. The ranges and `keep` stay as they
    /// are until the stream has run the kernel.
    pub unsafe fn launch(
        self: &Arc<Self>,
        work: Work,
        keep: &mut KernelResources,
        stream: RawStream,
    ) -> Result<()> {
        let table = work.table;
        let Copies { dsts, srcs, lens } = table.blocks(work.blocks);
        // Those that need 16-byte alignment come first.
        let parts = [
            table.descriptors.as_bytes(),
            work.strided.pages.as_bytes(),
            table.starts.as_bytes(),
            dsts.as_bytes(),
            srcs.as_bytes(),
            lens.as_bytes(),
        ];
        let mut memory =
            self.tables.take(&self.context, parts.iter().map(|part| part.len()).sum())?;
        // Each thread of the strided kernel reads its parts, which would be slow across the bus.
        // SAFETY: `keep` gets the memory, even if the upload fails.
        let written = unsafe { memory.write(parts, 3, stream) };
        *keep = Some([memory.lend(), self.clone()]);
        let [mut descriptors, pages, mut starts, dsts, srcs, lens_at] = written?;
        for &Launch { count, words } in table.launches.iter().filter(|it| it.count > 0) {
            let share = words.div_ceil(MAX_STRIDED_GRID).next_multiple_of(TILE);
            let grid = (words.div_ceil(share) as u32, THREADS);
            let arguments = [descriptors, starts, pages, count, share];
            // SAFETY: these are the kernel's arguments; the rest is the caller's promise.
            unsafe { driver::launch(self.strided.raw, grid, arguments, stream) }?;
            descriptors += count * size_of::<KernelDescriptor>() as u64;
            starts += count * size_of::<u64>() as u64;
        }
        if let count @ 1.. = lens.len() as u64 {
            let grid = (count.div_ceil(WARPS).min(MAX_BLOCKS_GRID) as u32, THREADS);
            // SAFETY: as above.
            unsafe { driver::launch(self.blocks.raw, grid, [dsts, srcs, lens_at, count], stream) }?;
        }
        Ok(())
    }
}

impl Function {
    /// Needs the context to be current.
    fn load(context: &Arc<Context>, ptx: &CStr, name: &CStr) -> Result<Self> {
        let module = driver::module_load(ptx)?;
        let mut function = Self { raw: RawFunction::default(), module, context: context.clone() };
        function.raw = driver::module_function(module, name)?;
        Ok(function)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: this value owns the module, and each tracker whose work runs it holds this value.
        self.context.release("the copy kernel", || unsafe { driver::module_unload(self.module) });
    }
}

struct Kernels;

impl Teardown for Kernels {
    /// The driver must not be torn down in the middle of a load.
    fn await_gpu(&self, deadline: Deadline) -> Result<()> {
        let wait = Wait::new(&"waiting for the copy kernels to load", PeerId::NONE, deadline);
        while !LOADS.lock().is_empty() {
            wait.nap(Duration::from_millis(1))?;
        }
        Ok(())
    }

    fn forget(&self, device: Option<usize>) {
        for load in LOADS.lock().iter_mut() {
            load.is_wanted &= device.is_some_and(|device| device != load.context.ordinal);
        }
        let chosen = |(context, _): &mut Tried| device.is_none_or(|d| d == context.ordinal);
        let forgotten: Vec<_> = KERNELS.lock().extract_if(.., chosen).collect();
        drop(forgotten);
    }
}
