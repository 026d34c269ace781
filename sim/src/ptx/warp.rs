//! Executes one warp: each instruction once, for all the lanes that have reached it.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};
use std::{array, iter, thread};

use super::instruction::{Instruction, Op, Shuffle};
use super::registers::{Initial, Register};
use super::{Kernel, Memory};

pub(super) const LANES: usize = 32;

/// One register's value in each lane.
pub(super) type Lanes = [u64; LANES];

/// A set of lanes, one bit each.
pub(super) type Mask = u32;

/// Not zero, so that a kernel that reads a register before writing it goes visibly wrong.
const UNDEFINED: u64 = 0xdead_beef_dead_beef;

/// PTX bounds `nanosleep` at a millisecond.
const MAX_SLEEP: Duration = Duration::from_millis(1);

static TIMER_START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: Mask,
    /// At a shuffle that other lanes have yet to reach.
    blocked: bool,
}

/// The state of a launch, which all its warps use in turn.
pub(super) struct Warp<'a> {
    kernel: &'a Kernel,
    grid: [u32; 3],
    block: [u32; 3],
    params: &'a [Vec<u8>],
    memory: &'a mut dyn Memory,
    registers: Vec<Lanes>,
    /// The lanes that have not exited.
    live: Mask,
    /// The paths that are not running, no two at one instruction.
    parked: Vec<Path>,
}

impl<'a> Warp<'a> {
    pub fn new(
        kernel: &'a Kernel,
        grid: [u32; 3],
        block: [u32; 3],
        params: &'a [Vec<u8>],
        memory: &'a mut dyn Memory,
    ) -> Self {
        let registers = vec![[UNDEFINED; LANES]; kernel.registers.len()];
        Warp { kernel, grid, block, params, memory, registers, live: 0, parked: Vec::new() }
    }

    /// Runs up to 32 consecutive threads of one block until all have exited.
    pub fn run(&mut self, block_index: u64, threads: Range<u64>) -> Result<(), String> {
        self.initialize(block_index, threads.start);
        self.live = Mask::MAX >> (LANES as u64 - (threads.end - threads.start));
        self.park(0, self.live, false);
        // Running the path at the earliest instruction first lets lanes meet again after a branch.
        while let Some(next) = self.earliest_path() {
            let path = self.parked.swap_remove(next);
            self.follow(path)?;
        }
        match self.parked.first() {
            Some(path) => Err(format!(
                "line {}: a shuffle waits for lanes that never reach it",
                self.kernel.code[path.at].line
            )),
            None => Ok(()),
        }
    }

    fn initialize(&mut self, block_index: u64, first_thread: u64) {
        let coordinate = |index: u64, shape: [u32; 3], axis: usize| {
            let stride: u64 = shape[..axis].iter().copied().map(u64::from).product();
            index / stride % u64::from(shape[axis])
        };
        for (register, initial) in self.registers.iter_mut().zip(&self.kernel.registers) {
            *register = match *initial {
                Initial::Undefined => continue,
                Initial::Constant(value) => [value; LANES],
                Initial::BlockShape(axis) => [self.block[axis].into(); LANES],
                Initial::GridShape(axis) => [self.grid[axis].into(); LANES],
                Initial::BlockIndex(axis) => [coordinate(block_index, self.grid, axis); LANES],
                Initial::ThreadIndex(axis) => {
                    array::from_fn(|lane| coordinate(first_thread + lane as u64, self.block, axis))
                }
                Initial::Lane => array::from_fn(|lane| lane as u64),
            };
        }
    }

    fn earliest_path(&self) -> Option<usize> {
        let ready = self.parked.iter().enumerate().filter(|(_, path)| !path.blocked);
        ready.min_by_key(|(_, path)| path.at).map(|(index, _)| index)
    }

    fn park(&mut self, at: usize, lanes: Mask, blocked: bool) {
        if lanes == 0 {
            return;
        }
        match self.parked.iter_mut().find(|path| path.at == at) {
            Some(path) => *path = Path { at, lanes: path.lanes | lanes, blocked },
            None => self.parked.push(Path { at, lanes, blocked }),
        }
    }

    fn exit(&mut self, lanes: Mask) {
        self.live &= !lanes;
        // A shuffle does not wait for lanes that have exited.
        for path in &mut self.parked {
            path.blocked = false;
        }
    }

    /// Runs a path until it branches, blocks, exits or meets another, and parks what is left of it.
    fn follow(&mut self, Path { mut at, lanes, .. }: Path) -> Result<(), String> {
        while let Some(instruction) = self.kernel.code.get(at) {
            let active = lanes & self.enabled(instruction);
            match &instruction.op {
                _ if active == 0 => {}
                &Op::Branch(target) => {
                    self.park(target, active, false);
                    self.park(at + 1, lanes & !active, false);
                    return Ok(());
                }
                Op::Exit => {
                    self.exit(active);
                    self.park(at + 1, lanes & !active, false);
                    return Ok(());
                }
                Op::Shuffle(shuffle) if self.awaited(shuffle, active) != 0 => {
                    self.park(at, lanes, true);
                    return Ok(());
                }
                op => self
                    .execute(op, active)
                    .map_err(|fault| format!("line {}: {fault}", instruction.line))?,
            }
            at += 1;
            if self.parked.iter().any(|path| path.at == at) {
                self.park(at, lanes, false);
                return Ok(());
            }
        }
        self.exit(lanes);
        Ok(())
    }

    fn enabled(&self, instruction: &Instruction) -> Mask {
        let Some((predicate, wanted)) = instruction.guard else {
            return Mask::MAX;
        };
        let lanes = self.registers[predicate].iter().rev();
        let set = lanes.fold(0, |mask, &value| (mask << 1) | (value as Mask & 1));
        if wanted { set } else { !set }
    }

    fn execute(&mut self, op: &Op, active: Mask) -> Result<(), String> {
        match *op {
            Op::Compute { function, ty, dst, sources: [a, b, c] } => {
                let result = function
                    .apply(ty, [&self.registers[a], &self.registers[b], &self.registers[c]]);
                self.write(dst, active, &result);
            }
            Op::Unpack { halves: [low, high], src } => {
                let whole = self.registers[src];
                self.write(low, active, &whole);
                self.write(high, active, &whole.map(|value| value >> 32));
            }
            Op::LoadParam { ty, dst, index } => {
                let bytes = self.params[index].iter().rev();
                let value = bytes.fold(0, |value, &byte| (value << 8) | u64::from(byte));
                self.write(dst, active, &[ty.extend(value); LANES]);
            }
            Op::Load(ref access) => access.load(&mut self.registers, active, self.memory)?,
            Op::Store(ref access) => access.store(&self.registers, active, self.memory)?,
            Op::Shuffle(ref shuffle) => self.shuffle(shuffle, active)?,
            Op::ReadTimer(dst) => {
                // A kernel that reads the timer is waiting, so the host may have the core.
                thread::yield_now();
                self.write(dst, active, &[TIMER_START.elapsed().as_nanos() as u64; LANES]);
            }
            Op::Sleep(nanoseconds) => {
                let times = each(active).map(|lane| self.registers[nanoseconds][lane] as u32);
                thread::sleep(MAX_SLEEP.min(Duration::from_nanos(times.fold(0, u32::max).into())));
            }
            Op::Fence => fence(Ordering::SeqCst),
            Op::Trap => return Err("the kernel executed `trap`".into()),
            Op::Branch(_) | Op::Exit => unreachable!("`follow` handles control flow"),
        }
        Ok(())
    }

    fn write(&mut self, dst: Register, active: Mask, values: &Lanes) {
        let register = &mut self.registers[dst];
        if active == Mask::MAX {
            *register = *values;
        } else {
            each(active).for_each(|lane| register[lane] = values[lane]);
        }
    }

    /// The lanes that must reach a shuffle before the active ones can execute it.
    fn awaited(&self, shuffle: &Shuffle, active: Mask) -> Mask {
        let members = &self.registers[shuffle.members];
        each(active).fold(0, |all, lane| all | members[lane] as Mask) & self.live & !active
    }

    fn shuffle(&mut self, shuffle: &Shuffle, active: Mask) -> Result<(), String> {
        let (mut values, mut in_range) = ([0; LANES], [0; LANES]);
        for lane in each(active) {
            let read = |register: Register| self.registers[register][lane] as usize;
            let (clamp, segment) =
                (read(shuffle.bounds) % LANES, (read(shuffle.bounds) >> 8) % LANES);
            let asked = (lane & segment) | ((read(shuffle.from) % LANES) & !segment);
            let valid = asked <= (lane & segment) | (clamp & !segment);
            let from = if valid { asked } else { lane };
            let pair: Mask = (1 << lane) | (1 << from);
            if read(shuffle.members) as Mask & active & pair != pair {
                return Err(format!(
                    "lane {lane} reads lane {from} in a shuffle that one of them is not part of"
                ));
            }
            (values[lane], in_range[lane]) = (self.registers[shuffle.src][from], valid.into());
        }
        self.write(shuffle.dst, active, &values);
        if let Some(flag) = shuffle.in_range {
            self.write(flag, active, &in_range);
        }
        Ok(())
    }
}

pub(super) fn each(mut lanes: Mask) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = lanes.trailing_zeros() as usize;
        lanes &= lanes.checked_sub(1)?;
        Some(lane)
    })
}
