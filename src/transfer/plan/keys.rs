//! The keys of a plan: where they are mapped, and the leases that a post takes on them.

use std::time::Duration;

use super::{Bounds, Plan};
use crate::error::{push, push_with};
use crate::monitor::wait::Deadline;
use crate::transfer::Op;
use crate::transfer::pattern::{Descriptor, Pair};
use crate::{Error, MAX_BLOCKS, Mapping, PeerId, RegionCache, RemoteKey, Result};

/// A cache, and the device that does the copying.
pub type Mapper<'a> = (&'a RegionCache, usize);

/// The base of a key that has yet to be mapped. No mapping has an address this high.
const UNMAPPED: u64 = 1 << 62;

/// Keys of a plan, each with its index.
pub type Keys = [(u32, RemoteKey)];

/// Leases the first of `keys`, which is not cached. The others that are not are mapped meanwhile, so
/// that their round trips overlap.
#[cold]
pub fn lease_first((cache, device): Mapper, keys: &Keys, deadline: Deadline) -> Result<Mapping> {
    let first = &keys[0].1;
    if keys.len() > 1 {
        match cache.prefetch_within(keys.iter().map(|(_, key)| key), device, deadline.remaining()) {
            // That may be the answer to an earlier call. Each key's own map tells.
            Err(Error::Suspended) => {}
            fetched => fetched?,
        }
    }
    match deadline.remaining() {
        Duration::MAX => cache.lease(first, device),
        _ => cache.lease_within(first, device, deadline),
    }
}

impl Plan {
    /// Adds an array's key, and gives its index and its base.
    #[inline]
    pub fn add_key(&mut self, mapper: Mapper, key: &RemoteKey) -> Result<(u32, u64)> {
        let index = self.bounds.len();
        Error::check_limit("arrays", index + 1, MAX_BLOCKS)?;
        push(&mut self.bounds, Bounds::default())?;
        Ok((index as u32, self.use_key(mapper, index as u32, key)?))
    }

    /// Gives the address from which the key's copies count. A key that is not cached gets a stand-in,
    /// until [`Plan::map_missing_keys`].
    #[inline(always)]
    pub(super) fn use_key(
        &mut self,
        (cache, device): Mapper,
        index: u32,
        key: &RemoteKey,
    ) -> Result<u64> {
        self.op.check_allowed(key)?;
        // Unwatched keys are told apart by their mappings, so those must all be open at one time.
        let base = if key.is_watched() { cache.last_address(key, device) } else { None };
        let base = base.unwrap_or(UNMAPPED);
        self.has_missing_keys |= base == UNMAPPED;
        let bounds = &mut self.bounds[index as usize];
        (bounds.base, bounds.len) = (base, key.len);
        push_with(&mut self.used, || Ok((index, key.clone()))).map(|()| base)
    }

    #[cold]
    pub(super) fn map_missing_keys(&mut self, mapper: Mapper) -> Result<()> {
        self.has_missing_keys = false;
        self.lease(mapper, &mut Vec::new(), |keys| lease_first(mapper, keys, Deadline::NEVER))
    }

    pub fn keys(&self) -> impl Iterator<Item = &RemoteKey> {
        self.used.iter().map(|(_, key)| key)
    }

    /// Leases every key, and follows the mappings that have moved since the last time. `on_miss` leases
    /// the first of the keys that it is given.
    #[inline(always)]
    pub fn lease(
        &mut self,
        (cache, device): Mapper,
        into: &mut Vec<Mapping>,
        mut on_miss: impl FnMut(&Keys) -> Result<Mapping>,
    ) -> Result<()> {
        let (mut moved, mut has_missed) = (false, false);
        into.try_reserve(self.used.len()).map_err(Error::no_memory)?;
        for (at, (index, key)) in self.used.iter().enumerate() {
            // Two writes, so that a hit's lease can stay in registers.
            let place = &mut into.spare_capacity_mut()[0];
            let ptr = match cache.map_if_cached(key, device) {
                Some(mapping) => place.write(mapping?).ptr(),
                None => {
                    // Only the first miss fetches the rest: a small cache may not keep them all.
                    let end = if has_missed { at + 1 } else { self.used.len() };
                    has_missed = true;
                    place.write(on_miss(&self.used[at..end])?).ptr()
                }
            };
            // SAFETY: the item after the last has just been written.
            unsafe { into.set_len(into.len() + 1) };
            moved |= ptr != self.bounds[*index as usize].base;
        }
        if moved { self.follow(into) } else { Ok(()) }
    }

    #[cold]
    fn follow(&mut self, mappings: &[Mapping]) -> Result<()> {
        self.clear_shifts()?;
        self.table_is_current = false;
        self.touched = None;
        for ((index, _), mapping) in self.used.iter().zip(mappings) {
            let old = std::mem::replace(&mut self.bounds[*index as usize].base, mapping.ptr());
            self.shifts[*index as usize] = mapping.ptr().wrapping_sub(old);
        }
        for (remote, label) in self.remote.iter_mut().zip(&self.labels[..self.count]) {
            *remote = remote.wrapping_add(self.shifts[label.key as usize]);
        }
        for Descriptor { first, label, .. } in &mut self.strided.list {
            *first = first.plus(Pair::of(self.op, 0, self.shifts[label.key as usize]));
        }
        Ok(())
    }

    /// Sets each key's shift so that destinations, with their shifts added, are equal where they are the
    /// same bytes. Two mappings may show the same bytes, so watched keys go by their exporter's addresses.
    pub(super) fn place_destinations(&mut self) -> Result<()> {
        self.clear_shifts()?;
        if self.op == Op::Read || self.used.len() < 2 {
            return Ok(());
        }
        let base = |index: u32| self.bounds[index as usize].base;
        let place = |(index, key): &(u32, RemoteKey)| match key.is_watched() {
            true => (key.exporter().0, key.address),
            false => (PeerId::NONE.0, base(*index)),
        };
        self.used.sort_unstable_by_key(place);
        // The ranges are put side by side, which keeps a bitmap of them small.
        let (mut space, mut end, mut placed_end) = (None, 0u64, 0u64);
        for used @ (index, key) in &self.used {
            let (exporter, start) = place(used);
            if space.replace(exporter) != Some(exporter) || start > end {
                end = start;
            }
            self.shifts[*index as usize] = (placed_end - (end - start)).wrapping_sub(base(*index));
            let more = (start + key.len).saturating_sub(end);
            (end, placed_end) = (end + more, placed_end + more);
        }
        Ok(())
    }

    fn clear_shifts(&mut self) -> Result<()> {
        self.shifts.clear();
        self.shifts.try_reserve(self.bounds.len()).map_err(Error::no_memory)?;
        self.shifts.resize(self.bounds.len(), 0);
        Ok(())
    }
}
