//! The allocations that have a live registration, in an order that finds those within a range.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::allocation::Allocation;
use crate::RemoteKey;
use crate::handle::Layout;

/// The lengths within one size class differ by less than this many bits.
const CLASS_BITS: u32 = 4;

/// An allocation's size class, base and id. VMM ranges may overlap, so the base alone would not tell how
/// far back a search for an address must go.
pub type SiteKey = (u32, u64, [u64; 2]);

#[inline]
pub fn site_key(layout: &Layout) -> SiteKey {
    (layout.len.max(1).ilog2() / CLASS_BITS, layout.base, layout.id)
}

/// The sites that overlap the addresses `range`, at the cost of one search for each size class.
pub fn overlapping(
    sites: &BTreeMap<SiteKey, Site>,
    range: Range<u64>,
) -> impl Iterator<Item = &Site> {
    let ends = sites.first_key_value().zip(sites.last_key_value()).filter(|_| !range.is_empty());
    let classes = ends.map_or(0..0, |((first, _), (last, _))| first.0..last.0 + 1);
    let candidates = classes.flat_map(move |class| {
        let longest = u64::MAX >> (64 - CLASS_BITS * (class + 1));
        sites
            .range((class, range.start.saturating_sub(longest), [0; 2])..(class, range.end, [0; 2]))
            .rev()
    });
    candidates
        .map(|(_, site)| site)
        .filter(move |it| it.allocation.layout.range().end > range.start)
}

/// An allocation, and its registrations.
pub struct Site {
    pub allocation: Arc<Allocation>,
    /// Its live registrations, with the automatic one.
    pub serials: SmallVec<[u64; 2]>,
    pub automatic: Option<Box<Automatic>>,
}

/// The library's own registration of a whole allocation. `key_for` gives out slices of it, shares are
/// opened through it, and a mapping stays under it for a while after the others have closed.
pub struct Automatic {
    pub key: RemoteKey,
    /// Whether `key_for` has given it out. Then it lasts until its memory is freed or reclaimed.
    pub is_given_out: bool,
    /// The live shares that use it.
    pub shares: usize,
    pub last_use: Instant,
}

impl Automatic {
    /// Whether it only keeps mappings open for the allocation's next use.
    pub fn is_spare(&self) -> bool {
        !self.is_given_out && self.shares == 0
    }
}

impl Site {
    /// Whether the host may free it at any time.
    pub fn is_unpromised(&self) -> bool {
        self.automatic.as_ref().is_some_and(|it| it.is_given_out || it.shares == 0)
    }
}
