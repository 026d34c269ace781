//! Finds whether any two ranges overlap, in a few nanoseconds for each, and groups those that do.

use std::cell::Cell;

use crate::{Error, Result};

/// A start and a length, which is not zero.
pub type Span = (u64, u64);

/// A plain bitmap is used while it has no more than this many words for each span.
const DENSE_WORDS: u64 = 8;
/// A thread keeps no more scratch memory than this, in words.
const KEPT_WORDS: usize = 1 << 20;

thread_local!(static SCRATCH: Cell<Vec<u64>> = const { Cell::new(Vec::new()) });

/// Whether any two of the spans overlap.
#[inline]
pub fn any(spans: impl ExactSizeIterator<Item = Span> + Clone) -> Result<bool> {
    if are_ascending(spans.clone()) {
        return Ok(false);
    }
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    let found = any_unsorted(spans, &mut scratch);
    if scratch.capacity() <= KEPT_WORDS {
        let _ = SCRATCH.try_with(|kept| kept.set(scratch));
    }
    found
}

/// Whether each span ends before the next one starts.
#[inline]
fn are_ascending(mut spans: impl Iterator<Item = Span>) -> bool {
    let mut end = 0;
    spans.all(|(start, len)| std::mem::replace(&mut end, start.saturating_add(len)) <= start)
}

#[inline(never)]
fn any_unsorted(
    spans: impl ExactSizeIterator<Item = Span> + Clone,
    scratch: &mut Vec<u64>,
) -> Result<bool> {
    // Blocks are mostly pages, so one bit can stand for a page, or for a large part of one.
    let (count, first) = (spans.len(), spans.clone().next().map_or(0, |(start, _)| start));
    let (mut base, mut last, mut start_bits, mut len_bits) = (first, first, 0, 0);
    for (start, len) in spans.clone() {
        (base, last) = (base.min(start), last.max(start));
        (start_bits, len_bits) = (start_bits | (start ^ first), len_bits | len);
    }
    let shift = (start_bits | len_bits).trailing_zeros();
    let mut units = spans.map(|(start, len)| ((start - base) >> shift, len >> shift));
    // No span is longer than `longest`, and none starts after `last`.
    let (last, longest) = ((last - base) >> shift, len_bits >> shift);
    let words = last.saturating_add(longest) / 64 + 1;
    if words <= DENSE_WORDS * count as u64 {
        let bitmap = zeroed(scratch, words as usize)?;
        Ok(mark_all(units, longest, |word, mask| set(&mut bitmap[word as usize], mask)))
    } else if longest < 128 {
        // Twice the words that the spans can touch.
        let touched = words.min(count as u64 * ((longest + 62) / 64 + 1)) as usize;
        let table = zeroed(scratch, 2 * (2 * touched).next_power_of_two())?.as_chunks_mut().0;
        Ok(mark_all(units, longest, |word, mask| set(sparse_word(table, word), mask)))
    } else if let len_width = 64 - longest.leading_zeros()
        && len_width < last.leading_zeros()
    {
        // Single words sort twice as fast as pairs.
        let sorted = zeroed(scratch, count)?;
        sorted.iter_mut().zip(units).for_each(|(it, (start, len))| *it = start << len_width | len);
        sorted.sort_unstable();
        Ok(!are_ascending(sorted.iter().map(|it| (it >> len_width, it & ((1 << len_width) - 1)))))
    } else {
        let sorted = zeroed(scratch, 2 * count)?.as_chunks_mut().0;
        sorted.fill_with(|| units.next().unwrap_or_default().into());
        sorted.sort_unstable_by_key(|[start, _]| *start);
        Ok(!are_ascending(sorted.iter().map(|&it| it.into())))
    }
}

fn zeroed(scratch: &mut Vec<u64>, len: usize) -> Result<&mut [u64]> {
    scratch.clear();
    scratch.try_reserve_exact(len).map_err(Error::no_memory)?;
    scratch.resize(len, 0);
    Ok(scratch)
}

/// Gives `set` the bits of each span, a word at a time, until it finds one that was set before.
#[inline(always)]
fn mark_all(
    mut spans: impl Iterator<Item = Span>,
    longest: u64,
    mut set: impl FnMut(u64, u64) -> bool,
) -> bool {
    if longest == 1 {
        return spans.any(|(bit, _)| set(bit / 64, 1 << (bit % 64)));
    }
    spans.any(|(start, len)| {
        let last = start.saturating_add(len - 1);
        let (mut word, mut mask) = (start / 64, u64::MAX << (start % 64));
        while word < last / 64 {
            if set(word, mask) {
                return true;
            }
            (word, mask) = (word + 1, u64::MAX);
        }
        set(word, mask & (u64::MAX >> (63 - last % 64)))
    })
}

/// Sets these bits, and says whether any was set before.
#[inline(always)]
fn set(word: &mut u64, mask: u64) -> bool {
    let before = *word;
    *word |= mask;
    before & mask != 0
}

/// A word of a sparse bitmap: an open-addressed table of each word's number plus one, and the word.
#[inline(always)]
fn sparse_word(table: &mut [[u64; 2]], number: u64) -> &mut u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let last = table.len() - 1;
    let mut at = (number.wrapping_mul(GOLDEN_RATIO) >> (last as u64).leading_zeros()) as usize;
    // One test, since a branch on whether the word is new could not be predicted.
    while table[at][0].min(table[at][0] ^ (number + 1)) != 0 {
        at = (at + 1) & last;
    }
    table[at][0] = number + 1;
    &mut table[at][1]
}

/// Sorts the items, and splits them into groups so that no span overlaps one of another group.
pub fn groups<T>(mut items: &mut [T], span: impl Fn(&T) -> Span) -> impl Iterator<Item = &mut [T]> {
    items.sort_unstable_by_key(|item| span(item).0);
    std::iter::from_fn(move || {
        let mut end = span(items.first()?).0 + 1;
        let joins = |&(start, len): &Span| {
            let joins = start < end;
            end = end.max(start + len);
            joins
        };
        let count = items.iter().map(&span).take_while(joins).count();
        items.split_off_mut(..count)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_comparing_every_pair() {
        let (mut rng, mut verdicts) = (fastrand::Rng::with_seed(1), [0; 2]);
        for _ in 0..20_000 {
            let (unit, base) = ([1, 48, 4096][rng.usize(..3)], rng.u64(..1 << 47));
            let (count, longest) = (rng.usize(1..20), [1, 3, 64, 200, 1 << 30][rng.usize(..5)]);
            let room = longest << rng.u32(2..12);
            let mut spans = Vec::from_iter(
                (0..count).map(|_| (base + unit * rng.u64(..room), unit * rng.u64(1..=longest))),
            );
            // Another allocation, far away.
            spans.extend(rng.bool().then_some((base + (unit << 44), unit)));
            let meet = |a: &Span, b: &Span| a.0 < b.0 + b.1 && b.0 < a.0 + a.1;
            let expected = (0..count).any(|at| spans[..at].iter().any(|it| meet(it, &spans[at])));
            assert_eq!(any(spans.iter().copied()).unwrap(), expected, "{spans:?}");
            assert_eq!(groups(&mut spans, |it| *it).any(|group| group.len() > 1), expected);
            verdicts[usize::from(expected)] += 1;
        }
        assert!(verdicts.iter().all(|count| *count > 5000), "{verdicts:?}");
    }
}
