//! The checked copies of a transfer: blocks, in the three columns that the driver and the kernel
//! take, and descriptors of strided copies.

mod block_list;
mod keys;
mod last_wins;
mod sources;
mod stages;

pub use self::block_list::check_apart;
pub use self::keys::{Mapper, lease_first};
use self::stages::Destinations;
use super::Op;
use super::local::Locals;
use super::pattern::{Descriptor, Descriptors, Label, Pair, Pattern};
use super::table::Table;
use super::touched::Touched;
use crate::error::push;
use crate::{Error, RemoteKey, Result};

pub struct Plan {
    pub op: Op,
    /// The columns keep their full length. Only the first `count` rows are copies.
    local: Vec<u64>,
    /// Addresses in the mappings as they last were.
    remote: Vec<u64>,
    lens: Vec<u64>,
    labels: Vec<Label>,
    count: usize,
    pub strided: Descriptors,
    pub destinations: Destinations,
    table: Table,
    table_is_current: bool,
    /// The addresses in use, once a post has had to check their pages.
    touched: Option<Touched>,
    /// By key index.
    bounds: Vec<Bounds>,
    /// Room for a distance for each key index.
    shifts: Vec<u64>,
    /// The keys that some copy uses, with their indices.
    used: Vec<(u32, RemoteKey)>,
    has_missing_keys: bool,
    pub locals: Locals,
}

/// The remote and the local range that a block of one key is checked against. A key is mostly used with
/// one local allocation.
#[derive(Clone, Copy, Default)]
struct Bounds {
    /// Where the key was mapped; 0 until a block uses it.
    base: u64,
    len: u64,
    local_start: u64,
    local_len: u64,
}

/// One of the three columns for each of destination, source and length.
#[derive(Clone, Copy)]
pub struct Copies<'a> {
    pub dsts: &'a [u64],
    pub srcs: &'a [u64],
    pub lens: &'a [u64],
}

/// Everything that one post copies.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub blocks: Copies<'a>,
    pub strided: &'a Descriptors,
    /// The same copies, if a kernel is to do them.
    pub table: &'a Table,
}

impl<'a> From<Copies<'a>> for Work<'a> {
    #[inline]
    fn from(blocks: Copies<'a>) -> Self {
        Self { blocks, strided: Descriptors::NONE, table: Table::NONE }
    }
}

impl Plan {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            op: Op::Read,
            local: Vec::new(),
            remote: Vec::new(),
            lens: Vec::new(),
            labels: Vec::new(),
            count: 0,
            strided: Descriptors::default(),
            destinations: Destinations::default(),
            table: Table::default(),
            table_is_current: false,
            touched: None,
            bounds: Vec::new(),
            shifts: Vec::new(),
            used: Vec::new(),
            has_missing_keys: false,
            locals: Locals::default(),
        })
    }

    /// Empties it, and keeps its memory.
    #[inline]
    pub fn clear(&mut self) {
        (self.count, self.table_is_current, self.has_missing_keys) = (0, false, false);
        self.strided.clear();
        self.destinations.clear();
        self.touched = None;
        self.bounds.clear();
        self.used.clear();
        self.locals.clear();
    }

    /// About how many bytes of host memory it holds.
    #[inline]
    pub fn capacity_bytes(&self) -> usize {
        super::spare::BLOCK_BYTES * self.lens.capacity()
            + size_of::<Bounds>() * self.bounds.capacity()
            + size_of::<(u32, RemoteKey)>() * self.used.capacity()
            + self.strided.capacity_bytes()
            + self.destinations.capacity_bytes()
            + self.table.capacity_bytes()
    }

    /// Ends a plan of arrays, whose local sides lie in `locals`, or in the plan's own.
    pub fn finish_arrays(&mut self, mapper: Mapper, locals: Option<&Locals>) -> Result<()> {
        if self.has_missing_keys {
            self.map_missing_keys(mapper)?;
        }
        if self.shares_memory_with(locals.unwrap_or(&self.locals))
            && let Some(conflict) = self.find_overwritten_source()?
        {
            let indices = [conflict.writer, conflict.reader];
            let names = Box::new(indices.map(|index| index.to_string()));
            return Err(Error::OverlappingArrays { indices, names });
        }
        self.order_arrays()
    }

    /// Adds one block that has been checked.
    #[inline]
    pub fn add_block(&mut self, start: Pair, len: u64, label: Label) -> Result<()> {
        if self.count == self.lens.len() {
            self.reserve((2 * self.count).max(16))?;
        }
        let (local, remote) = self.op.order(start.dst, start.src);
        self.set_row(self.count, (local, remote, len), label);
        self.count += 1;
        Ok(())
    }

    #[inline]
    fn set_row(&mut self, row: usize, (local, remote, len): (u64, u64, u64), label: Label) {
        (self.local[row], self.remote[row]) = (local, remote);
        (self.lens[row], self.labels[row]) = (len, label);
    }

    fn drop_empty_rows(&mut self) {
        for row in 0..std::mem::take(&mut self.count) {
            if let len @ 1.. = self.lens[row] {
                self.set_row(
                    self.count,
                    (self.local[row], self.remote[row], len),
                    self.labels[row],
                );
                self.count += 1;
            }
        }
    }

    /// Gives its index, for [`Plan::add_descriptor`].
    #[inline]
    pub fn add_pattern(&mut self, pattern: Pattern) -> Result<u32> {
        push(&mut self.strided.patterns, pattern).map(|()| self.strided.patterns.len() as u32 - 1)
    }

    /// Adds one strided copy that has been checked.
    #[inline]
    pub fn add_descriptor(&mut self, first: Pair, pattern: u32, label: Label) -> Result<()> {
        push(&mut self.strided.list, Descriptor { first, label, pattern, stages_after: 0 })
    }

    /// Makes the columns at least this long.
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.lens.len() { self.grow(len) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        let more = len - self.lens.len();
        self.labels.try_reserve_exact(more).map_err(Error::no_memory)?;
        let mut columns = [&mut self.local, &mut self.remote, &mut self.lens];
        for column in &mut columns {
            column.try_reserve_exact(more).map_err(Error::no_memory)?;
        }
        columns.iter_mut().for_each(|column| column.resize(len, 0));
        self.labels.resize(len, Label::default());
        Ok(())
    }

    #[inline]
    pub fn block_count(&self) -> usize {
        self.count
    }

    /// The addresses that a post uses. The local ones are listed only if they lie in a mapping.
    pub fn touched(&mut self, device: usize) -> Result<&Touched> {
        let touched = match self.touched.take() {
            Some(known) => known,
            None => {
                let of = |column: &[u64], side: &dyn Fn(Pair) -> u64| {
                    let blocks = column.iter().zip(&self.lens[..self.count]);
                    let blocks = blocks.map(|(start, len)| *start..start + len);
                    super::touched::of(blocks, &self.strided, side, device)
                };
                let sides = |pair: Pair| self.op.order(pair.dst, pair.src);
                let local = match self.locals.mappings.is_empty() {
                    true => Vec::new(),
                    false => of(&self.local, &|pair| sides(pair).0)?,
                };
                let (remote, mappings) =
                    (of(&self.remote, &|pair| sides(pair).1)?, self.locals.mappings.clone());
                Touched { remote, local, mappings }
            }
        };
        Ok(self.touched.insert(touched))
    }

    /// What a post copies. The kernels' table is made at the first post that needs it.
    #[inline]
    pub fn work(&mut self, needs_table: bool) -> Result<Work<'_>> {
        let (dsts, srcs) = self.op.order(&self.local[..self.count], &self.remote[..self.count]);
        let blocks = Copies { dsts, srcs, lens: &self.lens[..self.count] };
        if needs_table && !self.table_is_current {
            self.table.fill(blocks, &self.strided)?;
            self.table_is_current = true;
        }
        Ok(Work { blocks, strided: &self.strided, table: &self.table })
    }
}
