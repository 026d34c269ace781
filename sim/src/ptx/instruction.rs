//! The decoded form of a kernel, in which every operand is an index.

use super::arithmetic::{Function, Type};
use super::registers::Register;

#[derive(Debug)]
pub(super) struct Instruction {
    /// A predicate, and the value that it must have in a lane that executes the instruction.
    pub guard: Option<(Register, bool)>,
    pub op: Op,
    pub line: usize,
}

#[derive(Debug)]
pub(super) enum Op {
    Compute {
        function: Function,
        ty: Type,
        dst: Register,
        /// A function of fewer than three operands ignores the rest.
        sources: [Register; 3],
    },
    /// `mov.b64 {low, high}, src`.
    Unpack {
        halves: [Register; 2],
        src: Register,
    },
    LoadParam {
        ty: Type,
        dst: Register,
        index: usize,
    },
    Load(Access),
    Store(Access),
    Shuffle(Shuffle),
    ReadTimer(Register),
    Sleep(Register),
    Fence,
    Branch(usize),
    Exit,
    Trap,
}

/// A load or store of one value or a vector.
#[derive(Debug)]
pub(super) struct Access {
    pub ty: Type,
    pub values: Vec<Register>,
    pub base: Register,
    pub offset: u64,
    /// Whether the kernel uses it to signal or to wait: `volatile`, `acquire` and the like.
    pub synchronizes: bool,
}

/// `shfl.sync.idx`.
#[derive(Debug)]
pub(super) struct Shuffle {
    pub dst: Register,
    pub in_range: Option<Register>,
    pub src: Register,
    pub from: Register,
    pub bounds: Register,
    pub members: Register,
}
