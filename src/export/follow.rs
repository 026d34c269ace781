//! Looks whether an allocation's memory is still the same. If it is not, its registrations either
//! follow their range to the new pages, or end.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation::Allocation;
use super::end::Mappings;
use super::sites::site_key;
use super::survey::{Survey, overlapping};
use super::table::{TABLE, Table};
use crate::ctx::Current;
use crate::peer::{MAX_REVOKED, PageNews, Reply};
use crate::vmm::{self, Span};
use crate::{Error, Result};

/// How many addresses are surveyed under one lock, so that a sweep holds up no check for long.
const STRETCH: u64 = 1 << 30;

/// Why an allocation is looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    /// Nobody has said anything. The host may be between a swap and its `refresh`.
    Routine,
    /// The host says that it has freed memory.
    Collect,
    /// The host says that it has swapped these pages, and that no peer uses them.
    Refresh,
}

/// What a look has found.
#[derive(Default)]
pub struct Finding {
    /// Whether the memory has been freed or replaced, and no registration follows it.
    pub is_gone: bool,
    /// The registrations that this look has ended.
    pub ended: usize,
    /// Why a new chunk cannot be served.
    pub unusable: Option<Error>,
}

impl Allocation {
    pub fn look(&self, reason: Reason) -> Result<Finding> {
        self.look_at(self.layout.range(), reason)
    }

    /// Looks at the chunks that overlap the addresses `part`.
    pub fn look_at(&self, part: Range<u64>, reason: Reason) -> Result<Finding> {
        let (layout, mut finding) = (&self.layout, Finding::default());
        if !layout.kind.is_vmm() {
            finding.is_gone = !any_is_current(&self.spans.lock())?;
            finding.ended = if finding.is_gone { TABLE.lock().end_site(layout) } else { 0 };
            return Ok(finding);
        }
        let _current = Current::any(self.device)?;
        let mut part = part.start.max(layout.base)..part.end.min(layout.base + layout.len);
        while !part.is_empty() && !finding.is_gone {
            let stretch = part.start..part.end.min(part.start + STRETCH);
            part.start = stretch.end;
            self.look_at_chunks(stretch, reason, &mut finding)?;
        }
        Ok(finding)
    }

    /// Compares some chunks with the driver's, and acts on the difference. Needs a context.
    fn look_at_chunks(
        &self,
        part: Range<u64>,
        reason: Reason,
        finding: &mut Finding,
    ) -> Result<()> {
        let (granule, mut spans) = (vmm::granule(self.device)?, self.spans.lock());
        let survey = Survey::of(&spans, &self.layout, part.clone(), granule)?;
        finding.unusable = finding.unusable.take().or(survey.unusable.clone());
        if survey.changed.is_empty() && reason != Reason::Refresh {
            return Ok(());
        }
        // While some chunk is still there, the range has not been freed and given to other data.
        let follows = self.follows_range.load(Relaxed)
            || (reason == Reason::Routine && any_is_current(&spans)?);
        let mut table = TABLE.lock();
        if !survey.changed.is_empty() {
            finding.ended += table.end_unless_following(self, follows);
            finding.is_gone = !table.sites.contains_key(&site_key(&self.layout));
            // The spans stay as they were, so that each later look finds the same.
            if finding.is_gone {
                return Ok(());
            }
            self.follows_range.store(true, Relaxed);
        }
        table.tell_pages(self, &survey.changed, (reason == Reason::Refresh).then_some(part));
        drop(table);
        survey.apply(&mut spans);
        Ok(())
    }

    /// The first address of `part` that has no chunk.
    pub fn first_hole(&self, part: Range<u64>) -> Option<u64> {
        let (spans, mut at) = (self.spans.lock(), part.start);
        for span in &spans[overlapping(&spans, &part)] {
            at = if span.base <= at { span.end() } else { break };
        }
        (at < part.end).then_some(at)
    }
}

fn any_is_current(spans: &[Span]) -> Result<bool> {
    let mut answers = spans.iter().map(Span::is_current);
    answers.find(|answer| !matches!(answer, Ok(false))).unwrap_or(Ok(false))
}

impl Table {
    /// Only what the host has registered can follow: a share or a `key_for` names the old bytes.
    fn end_unless_following(&mut self, allocation: &Allocation, follows: bool) -> usize {
        let site = self.sites.get(&site_key(&allocation.layout));
        let ends = |serial: &&u64| !follows || !self.records[*serial].is_from_register;
        let ending =
            Vec::from_iter(site.iter().flat_map(|site| &site.serials).filter(ends).copied());
        self.end(ending.iter().copied(), Mappings::Close);
        ending.len()
    }

    fn tell_pages(
        &self,
        allocation: &Allocation,
        changed: &[Range<u64>],
        unused: Option<Range<u64>>,
    ) {
        let base = allocation.layout.base;
        let offsets = |range: &Range<u64>| range.start - base..range.end - base;
        for (token, grant) in self.grants.get(&site_key(&allocation.layout)).into_iter().flatten() {
            for some in changed.chunks(MAX_REVOKED).chain(changed.is_empty().then_some(changed)) {
                let (stale, unused) =
                    (some.iter().map(offsets).collect(), unused.as_ref().map(offsets));
                self.holdings[token].client.send(&Reply::Pages(PageNews {
                    grant: *grant,
                    stale,
                    unused,
                }));
            }
        }
    }
}
