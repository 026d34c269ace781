//! A first-fit allocator of integer ranges.

use std::collections::{BTreeMap, BTreeSet};

/// Free ranges, merged where they touch.
#[derive(Default)]
pub struct Extents {
    lengths: BTreeMap<u64, u64>,
    /// Starts by the logarithm of their length, which keeps a search from visiting every hole.
    classes: BTreeMap<u32, BTreeSet<u64>>,
}

/// How many holes of a request's own class, which may be too short, are tried.
const NEAR_FITS: usize = 16;

impl Extents {
    /// Takes the lowest range that fits.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let fits = |start: &&u64| self.lengths[start] >= len;
        let classes = self.classes.range(len.ilog2()..);
        let start =
            *classes.filter_map(|(_, starts)| starts.iter().take(NEAR_FITS).find(fits)).min()?;
        let rest = self.remove(start) - len;
        self.give(start + len, rest);
        Some(start)
    }

    pub fn give(&mut self, mut start: u64, mut len: u64) {
        if len == 0 {
            return;
        }
        if self.lengths.contains_key(&(start + len)) {
            len += self.remove(start + len);
        }
        if let Some((&before, &length)) = self.lengths.range(..start).next_back()
            && before + length == start
        {
            len += self.remove(before);
            start = before;
        }
        self.lengths.insert(start, len);
        self.classes.entry(len.ilog2()).or_default().insert(start);
    }

    /// Takes the whole free range that begins at `start`, and returns its length.
    pub fn remove(&mut self, start: u64) -> u64 {
        let Some(len) = self.lengths.remove(&start) else {
            return 0;
        };
        self.classes.entry(len.ilog2()).or_default().remove(&start);
        len
    }
}

#[cfg(test)]
mod tests {
    use super::Extents;

    #[test]
    fn lowest_hole_that_fits_is_taken_and_neighbours_merge() {
        let mut free = Extents::default();
        free.give(0, 10);
        assert_eq!([2, 3, 5, 1].map(|len| free.take(len)), [Some(0), Some(2), Some(5), None]);
        free.give(5, 5);
        free.give(0, 2);
        assert_eq!(free.take(3), Some(5));
        free.give(2, 3);
        assert_eq!(free.take(5), Some(0));
    }
}
