//! An interpreter for an integer subset of PTX, so that the simulator runs a program's real kernels.
//!
//! It covers integer arithmetic, predicates, branches, global loads and stores, `shfl.sync.idx`,
//! `%globaltimer` and `nanosleep`. Anything else, such as floating point, shared memory, atomics or
//! calls, fails in [`Module::parse`]. Warps run one after another on the calling thread, so a kernel
//! may wait for the clock or for the host, but not for another of its own threads.

mod access;
mod arithmetic;
mod decode;
mod instruction;
mod parse;
mod registers;
#[cfg(test)]
mod tests;
mod tokens;
mod warp;

use std::sync::Arc;

use instruction::Instruction;
use registers::Initial;
use warp::{LANES, Warp};

const MAX_THREADS_PER_BLOCK: u64 = 1024;

/// The address space that a kernel sees.
///
/// # Safety
/// The interpreter reads and writes through the pointers that `resolve` returns, so each must be
/// valid for its length until the next call.
pub unsafe trait Memory {
    /// Returns where the `len` bytes at the device address `address` are in this process, or `None`
    /// if any is unmapped, or if this is a store and they are read-only.
    fn resolve(&mut self, address: u64, len: usize, is_store: bool) -> Option<*mut u8>;
}

/// The kernels of one PTX text.
#[derive(Debug)]
pub struct Module {
    kernels: Vec<Arc<Kernel>>,
}

impl Module {
    /// Decodes every kernel in `text`. An error names the line and what is unsupported on it.
    pub fn parse(text: &str) -> Result<Module, String> {
        let kernels = parse::kernels(text)?.into_iter().map(Arc::new).collect();
        Ok(Module { kernels })
    }

    /// Returns the `.entry` with this name.
    pub fn kernel(&self, name: &str) -> Option<Arc<Kernel>> {
        self.kernels.iter().find(|k| k.name == name).cloned()
    }
}

/// One decoded `.entry`.
#[derive(Debug)]
pub struct Kernel {
    name: String,
    param_sizes: Vec<usize>,
    registers: Vec<Initial>,
    code: Vec<Instruction>,
}

impl Kernel {
    /// The size of each parameter, in bytes.
    pub fn param_sizes(&self) -> &[usize] {
        &self.param_sizes
    }

    /// Runs the kernel to its end, with each parameter given as little-endian bytes.
    ///
    /// An unmapped or misaligned access is an error. As on a GPU, earlier stores stay.
    pub fn run(
        &self,
        grid: [u32; 3],
        block: [u32; 3],
        params: &[Vec<u8>],
        memory: &mut dyn Memory,
    ) -> Result<(), String> {
        let name = &self.name;
        let (given, wanted) = (Vec::from_iter(params.iter().map(Vec::len)), self.param_sizes());
        if given != wanted {
            return Err(format!("{name} takes parameters of {wanted:?} bytes, not {given:?}"));
        }
        let (blocks, threads) = (volume(grid), volume(block));
        if blocks == 0 || !(1..=MAX_THREADS_PER_BLOCK).contains(&threads) {
            return Err(format!(
                "{name} cannot run as {grid:?} blocks of {block:?} threads: it needs at least one \
                 block, of 1 to {MAX_THREADS_PER_BLOCK} threads"
            ));
        }

        let mut warp = Warp::new(self, grid, block, params, memory);
        for block_index in 0..blocks {
            for first in (0..threads).step_by(LANES) {
                warp.run(block_index, first..threads.min(first + LANES as u64))
                    .map_err(|fault| format!("{name}, block {block_index}, {fault}"))?;
            }
        }
        Ok(())
    }
}

fn volume(shape: [u32; 3]) -> u64 {
    shape.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}
