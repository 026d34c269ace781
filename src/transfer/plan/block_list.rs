//! Checks a list of blocks, and merges neighbours.

use std::borrow::Borrow;
use std::ops::Range;

use super::sources::Conflict;
use super::{Bounds, Mapper, Plan};
use crate::transfer::pattern::{Label, Pair};
use crate::{Block, Error, MAX_BLOCKS, RemoteKey, Result};

impl Bounds {
    #[inline(always)]
    fn holds(&self, block: &Block) -> bool {
        let fits =
            |offset: u64, room: u64| offset < room && block.len.wrapping_sub(1) < room - offset;
        fits(block.remote_offset, self.len)
            && fits(block.local_ptr.wrapping_sub(self.local_start), self.local_len)
    }
}

impl Plan {
    /// Fills an empty plan: checks each block on both sides, and merges neighbours.
    #[inline]
    pub fn add_blocks<K: Borrow<RemoteKey>>(
        &mut self,
        mapper: Mapper,
        keys: &[K],
        mut blocks: impl Iterator<Item = impl Borrow<Block>>,
    ) -> Result<()> {
        let (expected, most) = blocks.size_hint();
        Error::check_limit("blocks", expected, MAX_BLOCKS)?;
        self.reserve(expected)?;
        self.bounds.try_reserve(keys.len()).map_err(Error::no_memory)?;
        self.bounds.resize(keys.len(), Bounds::default());
        let total = match (most == Some(1)).then(|| blocks.next()).flatten() {
            Some(only) => self.add_only_block(mapper, keys, only.borrow()).map(|()| 1)?,
            None => self.add_each_block(mapper, keys, blocks)?,
        };
        if self.has_missing_keys {
            self.map_missing_keys(mapper)?;
        }
        if self.shares_memory_with(&self.locals)
            && let Some(conflict) = self.find_overwritten_source()?
        {
            return Err(self.refuse(conflict, total));
        }
        if self.count < 2 { Ok(()) } else { self.trim_overwritten() }
    }

    /// A single block has nothing to be merged with, or to share its bounds with.
    #[inline(always)]
    fn add_only_block<K: Borrow<RemoteKey>>(
        &mut self,
        mapper: Mapper,
        keys: &[K],
        block: &Block,
    ) -> Result<()> {
        let Block { local_ptr, remote_offset, len, key_index } = *block;
        let key = keys.get(key_index as usize).map(K::borrow);
        if let Some((key, _)) = self.check(mapper, key, block, 0)? {
            let remote = self.use_key(mapper, key_index, key)?.wrapping_add(remote_offset);
            self.add_block(
                Pair::of(self.op, local_ptr, remote),
                len,
                Label { key: key_index, item: 0 },
            )?;
        }
        Ok(())
    }

    /// Returns their number.
    #[inline(always)]
    fn add_each_block<K: Borrow<RemoteKey>>(
        &mut self,
        mapper: Mapper,
        keys: &[K],
        blocks: impl Iterator<Item = impl Borrow<Block>>,
    ) -> Result<usize> {
        let (mut index, mut count) = (0, 0);
        // Where a block must start to be merged with the last copy.
        let mut next = (0, 0, 0);
        // Unlike a `for`, this runs nested iterators as nested loops.
        blocks.into_iter().try_for_each(|block| {
            let block = block.borrow();
            let bounds = match self.bounds.get(block.key_index as usize) {
                Some(bounds) if bounds.holds(block) => bounds,
                _ => {
                    let key = keys.get(block.key_index as usize).map(K::borrow);
                    if !self.check_in_full(mapper, key, block, index, &mut next.0)? {
                        index += 1;
                        return Error::check_limit("blocks", index, MAX_BLOCKS);
                    }
                    &self.bounds[block.key_index as usize]
                }
            };
            let remote = bounds.base.wrapping_add(block.remote_offset);
            let start = (block.local_ptr, remote, block.key_index);
            if start == next {
                self.lens[count - 1] += block.len;
            } else {
                if count >= self.lens.len() {
                    self.reserve((2 * count).clamp(16, MAX_BLOCKS + 1))?;
                }
                // SAFETY: `reserve` keeps the columns at one length, which is above `count`.
                unsafe {
                    *self.local.get_unchecked_mut(count) = start.0;
                    *self.remote.get_unchecked_mut(count) = start.1;
                    *self.labels.get_unchecked_mut(count) =
                        Label { key: start.2, item: index as u32 };
                    *self.lens.get_unchecked_mut(count) = block.len;
                }
                count += 1;
            }
            next = (start.0 + block.len, start.1.wrapping_add(block.len), start.2);
            index += 1;
            Error::check_limit("blocks", index, MAX_BLOCKS)
        })?;
        self.count = count;
        Ok(index)
    }

    /// `total` is the number of blocks.
    #[cold]
    fn refuse(&self, Conflict { writer, reader }: Conflict, total: usize) -> Error {
        // A copy stands for the blocks up to the next copy's first.
        let blocks = |first: usize| {
            let mut firsts = self.labels[..self.count].iter().map(|it| it.item as usize);
            match firsts.find(|next| *next > first).unwrap_or(total) - 1 {
                last if last == first => format!("block {first}"),
                last => format!("blocks {first} to {last}"),
            }
        };
        overwrites_source(writer, &blocks(writer), &blocks(reader))
    }

    /// Checks a block that is outside its key's [`Bounds`], and sets those to the allocation that
    /// holds it. False if the block is empty.
    #[inline(never)]
    fn check_in_full(
        &mut self,
        mapper: Mapper,
        key: Option<&RemoteKey>,
        block: &Block,
        index: usize,
        mergeable: &mut u64,
    ) -> Result<bool> {
        let Some((key, local)) = self.check(mapper, key, block, index)? else { return Ok(false) };
        let key_index = block.key_index;
        if self.bounds[key_index as usize].base == 0 {
            self.use_key(mapper, key_index, key)?;
        }
        let bounds = &mut self.bounds[key_index as usize];
        (bounds.local_start, bounds.local_len) = (local.start, local.end - local.start);
        // The last copy may have ended in another allocation.
        *mergeable = 0;
        Ok(true)
    }

    /// Checks both sides of a block. Gives its key and the local extent that holds it, unless it is empty.
    #[inline(always)]
    fn check<'a>(
        &mut self,
        mapper: Mapper,
        key: Option<&'a RemoteKey>,
        block: &Block,
        index: usize,
    ) -> Result<Option<(&'a RemoteKey, Range<u64>)>> {
        let invalid = |reason| Error::InvalidBlock { index, reason };
        let Block { local_ptr, remote_offset, len, key_index } = *block;
        let Some(key) = key else {
            return Err(invalid(format!(
                "it names key {key_index}, of {} keys",
                self.bounds.len()
            )));
        };
        Error::check_range(remote_offset, len, key.len)
            .map_err(|error| invalid(format!("in key {key_index}, {error}")))?;
        if len == 0 {
            return Ok(None);
        }
        Ok(Some((key, self.locals.find(local_ptr, len, mapper.1)?.map_err(invalid)?)))
    }
}

/// Refuses a single block whose two sides overlap, unless it is copied to itself.
#[inline(always)]
pub fn check_apart(local: u64, mapped: u64, len: u64) -> Result<()> {
    match local.abs_diff(mapped) {
        distance if distance == 0 || distance >= len => Ok(()),
        _ => Err(overwrites_source(0, "the block", "the same block")),
    }
}

/// The error for block `index`, which is the first of `writers`.
#[cold]
fn overwrites_source(index: usize, writers: &str, readers: &str) -> Error {
    let reason = format!(
        "the destination of {writers} overlaps the source of {readers}; copy through other memory, or \
         in two transfers"
    );
    Error::InvalidBlock { index, reason }
}
