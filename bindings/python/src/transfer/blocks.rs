//! Turns lists of offsets, strided runs and pages of bytes into the core's blocks.
//!
//! The core checks a block against its local allocation, which under a caching allocator holds many
//! arrays. So the bounds of the array itself are checked here.

use cuda_ipc_cache::{
    Block, Error, Layer, MAX_BLOCKS, Op, Pages, RegionCache, RemoteKey, Result, Strided, Transfer,
};

use super::column::{Column, INT32, Reader, WORD, with_capacity};

pub enum Blocks {
    /// Key indices, local offsets, remote offsets and lengths.
    Listed([Column; 4]),
    /// The same for the first block of each run, then its count, local stride and remote stride.
    Strided([Column; 7]),
    /// Local and remote page numbers, and the bytes in a page.
    Pages([Vec<i64>; 2], u64),
}

/// The keys of a transfer, and their local ranges.
pub struct BothSides {
    pub cache: RegionCache,
    pub op: Op,
    pub device: usize,
    pub keys: Vec<RemoteKey>,
    /// The local range that goes with each key.
    pub locals: Vec<Layer>,
}

impl BothSides {
    /// # Safety
    /// As for [`Transfer::prepare`].
    pub unsafe fn prepare(&self, blocks: &Blocks) -> Result<Transfer> {
        // SAFETY: the caller's promise. `listed` keeps below the columns' length, and `known` gets
        // only formats that have been checked.
        unsafe {
            match blocks {
                Blocks::Listed(columns) if columns.iter().all(|it| it.reads_as(WORD)) => {
                    self.listed(columns, |column, index| column.known(WORD, index))
                }
                Blocks::Listed(columns) if columns.iter().all(|it| it.reads_as(INT32)) => {
                    self.listed(columns, |column, index| column.known(INT32, index))
                }
                Blocks::Listed(columns) => self.listed(columns, |column, index| column.any(index)),
                Blocks::Strided(columns) => self.of(Strided::blocks(&self.runs(columns)?)?),
                Blocks::Pages([local, remote], page_len) => {
                    let pages = Pages { page_len: *page_len, layers: &self.locals, local, remote };
                    self.of(pages.blocks()?).map_err(|error| {
                        explain(error, |index| match remote[index % remote.len()] {
                            page @ ..0 => Err(format!("its remote page is negative: {page}")),
                            _ => Ok(()),
                        })
                    })
                }
            }
        }
    }

    /// # Safety
    /// As for [`Transfer::prepare`].
    #[inline(never)]
    unsafe fn of(&self, blocks: impl Iterator<Item = Block>) -> Result<Transfer> {
        // SAFETY: the caller's promise.
        unsafe { Transfer::prepare(&self.cache, self.op, self.device, &self.keys, blocks) }
    }

    /// # Safety
    /// As for [`Transfer::prepare`].
    unsafe fn listed(
        &self,
        columns: &[Column; 4],
        read: impl Fn(Reader, usize) -> u64,
    ) -> Result<Transfer> {
        let [keys, local_offsets, remote_offsets, lens] = columns.each_ref().map(Column::reader);
        let (locals, indices) = (&self.locals[..], 0..checked_len(columns)?);
        let alike = columns[0].constant().zip(columns[3].constant());
        let prepared = match alike
            .filter(|&(key, len)| len > 0 && place(locals, key, 0, len).is_some())
        {
            // With one key and one length, a block's check is one comparison.
            Some((key, len)) => {
                let local = locals[key as usize];
                let (last, key_index) = (local.len - len, key as u32);
                let blocks = indices.map(move |index| {
                    let offset = read(local_offsets, index);
                    let local_ptr = if offset <= last { local.ptr.wrapping_add(offset) } else { 0 };
                    Block { local_ptr, remote_offset: read(remote_offsets, index), len, key_index }
                });
                // SAFETY: the caller's promise.
                unsafe { self.of(blocks) }
            }
            None => {
                let blocks = indices.map(move |index| {
                    let (key, len) = (read(keys, index), read(lens, index));
                    let place = place(locals, key, read(local_offsets, index), len);
                    let (local_ptr, key_index) = place.map_or((0, u32::MAX), |it| (it, key as u32));
                    Block { local_ptr, remote_offset: read(remote_offsets, index), len, key_index }
                });
                // SAFETY: the caller's promise.
                unsafe { self.of(blocks) }
            }
        };
        // A bad block was passed on with a null pointer or no key, so its real fault is found here.
        prepared.map_err(|error| {
            explain(error, |index| {
                let [key, offset, _, len] = row(columns, index)?;
                self.locate(key, offset, len).map(drop)
            })
        })
    }

    fn runs(&self, columns: &[Column; 7]) -> Result<Vec<Strided>> {
        let run = |index| {
            let [key, offset, remote_offset, len, count, local_stride, remote_stride] =
                row(columns, index)?;
            let reach = count.checked_sub(1).map(|steps| steps.saturating_mul(local_stride));
            let local_ptr =
                self.locate(key, offset, reach.map_or(0, |it| it.saturating_add(len)))?;
            let first = Block { local_ptr, remote_offset, len, key_index: key as u32 };
            Ok(Strided { first, count, local_stride, remote_stride })
        };
        let (len, mut blocks_before) = (checked_len(columns)?, 0usize);
        let mut runs = with_capacity(len)?;
        for index in 0..len {
            let run = run(index).map_err(|reason: String| Error::InvalidBlock {
                index: blocks_before,
                reason: format!("it starts run {index}, and {reason}"),
            })?;
            blocks_before = blocks_before.saturating_add(run.count as usize);
            runs.push(run);
        }
        Ok(runs)
    }

    /// Like [`place`], with the reason.
    fn locate(&self, key: u64, offset: u64, len: u64) -> Result<u64, String> {
        place(&self.locals, key, offset, len).ok_or_else(|| match self.locals.get(key as usize) {
            None => format!("it names key {key}, of {} keys", self.keys.len()),
            Some(local) => {
                let range = Error::OutOfRange { offset, len, available: local.len };
                format!("in the local array, {range}")
            }
        })
    }
}

/// The address of `len` bytes at `offset` in the local range of `key`, if they are in it.
#[inline(always)]
fn place(locals: &[Layer], key: u64, offset: u64, len: u64) -> Option<u64> {
    let local = locals.get(key as usize)?;
    (len <= local.len.checked_sub(offset)?).then(|| local.ptr.wrapping_add(offset))
}

/// A broadcast array can be far longer than its memory.
pub fn checked_len(columns: &[Column]) -> Result<usize> {
    match Column::common_len(columns)? {
        len @ ..=MAX_BLOCKS => Ok(len),
        len => {
            Err(Error::Limit { what: "blocks", requested: len as u64, limit: MAX_BLOCKS as u64 })
        }
    }
}

fn row<const N: usize>(columns: &[Column; N], index: usize) -> Result<[u64; N], String> {
    let mut row = [0; N];
    for (value, column) in row.iter_mut().zip(columns) {
        *value = column.get(index)?;
    }
    Ok(row)
}

/// Gives a bad block the reason that `check` finds, if it finds one.
fn explain(error: Error, check: impl Fn(usize) -> Result<(), String>) -> Error {
    match error {
        Error::InvalidBlock { index, reason } => {
            Error::InvalidBlock { index, reason: check(index).err().unwrap_or(reason) }
        }
        other => other,
    }
}
