//! Copies of the listed pages of arrays, such as the layers of a paged KV cache.

use std::borrow::Borrow;
use std::fmt::Display;

use smallvec::SmallVec;

use super::arrays::{invalid_array, refusal};
use super::local::Locals;
use super::page_pattern::add_pattern;
use super::pattern::{Label, Pair};
use super::{Op, Transfer, spare};
use crate::{ArrayKey, Error, Layout, LocalArray, RegionCache, Result, cleanup, runtime};

/// Which axes of each layer mean what, on both sides. Negative numbers count from the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageAxes {
    /// The axis whose indices are the page numbers.
    pub pages: i64,
    /// The axis of the tokens within a page, if the two sides may have unlike numbers of them. The
    /// tokens of the listed pages are then copied in order, and one side's last page may be partial.
    pub tokens: Option<i64>,
}

/// The local side of a paged cache, checked once for any number of [`Transfer::prepare_pages`].
#[derive(Debug)]
pub struct LocalPages {
    layers: Vec<LocalArray>,
    axes: PageAxes,
    device: usize,
    locals: Locals,
}

impl LocalPages {
    /// Checks that each layer has the axes, and lies in one allocation. `device` does the copying.
    pub fn new(device: usize, layers: Vec<LocalArray>, axes: PageAxes) -> Result<Self> {
        cleanup::enter()?;
        let mut locals = Locals::default();
        for (index, layer) in layers.iter().enumerate() {
            let refuse = |why| invalid_array(index, why);
            axes.positions(layer.layout()).map_err(refuse)?;
            if layer.layout().span() > 0 {
                locals.find(layer.start(), layer.layout().span(), device)?.map_err(refuse)?;
            }
        }
        locals.prepare_for_reuse(device)?;
        Ok(Self { layers, axes, device, locals })
    }

    /// The array of each layer.
    pub fn layers(&self) -> &[LocalArray] {
        &self.layers
    }
}

impl PageAxes {
    /// The positions of the page axis and the token axis.
    pub(super) fn positions(self, layout: &Layout) -> Result<(usize, Option<usize>), String> {
        let find = |axis| layout.axis(axis).map_err(|error| error.to_string());
        match (find(self.pages)?, self.tokens.map(find).transpose()?) {
            (pages, Some(tokens)) if pages == tokens => {
                Err(format!("axis {pages} cannot be that of both the pages and the tokens"))
            }
            positions => Ok(positions),
        }
    }
}

/// How many of the latest patterns a layer's layouts are compared with. Hybrid models have a few.
const RECENT_PATTERNS: usize = 8;

impl Transfer {
    /// Prepares a copy between `local_pages` of each local layer and `remote_pages` of its key. Host
    /// time and memory grow with the layers plus the pages, and not with their product.
    ///
    /// Key `i` goes with layer `i`. The two have one dtype, and one shape but for their [`PageAxes`].
    /// Their strides may differ: [`ArrayKey::index`] takes a slice of the heads, and
    /// [`ArrayKey::permute`] puts the axes in the local order.
    ///
    /// # Safety
    /// As for [`Transfer::prepare`], of the listed pages. The layers have stayed allocated since
    /// [`LocalPages::new`].
    pub unsafe fn prepare_pages<I: Copy + TryInto<u64> + Display>(
        cache: &RegionCache,
        op: Op,
        keys: &[impl Borrow<ArrayKey>],
        local: &LocalPages,
        local_pages: &[I],
        remote_pages: &[I],
    ) -> Result<Self> {
        runtime::check()?;
        let LocalPages { layers, axes, device, locals } = local;
        if keys.len() != layers.len() {
            let (keys, layers) = (keys.len(), layers.len());
            let reason = format!("there are {keys} keys but {layers} layers; give one for each");
            return Err(Error::InvalidArgument(reason));
        }
        let mut plan = spare::take(
            op,
            Some(spare::ARRAY_BYTES * keys.len() + size_of::<Pair>() * local_pages.len()),
        );
        plan.locals.reuse(locals);
        let keys = keys.iter().map(Borrow::borrow);
        let mut recent = SmallVec::<[_; RECENT_PATTERNS]>::new();
        for (index, (key, layer)) in keys.zip(layers).enumerate() {
            op.check_array(index, key)?;
            let layouts = (layer.layout(), key.layout());
            let at = match recent.iter().rposition(|(known, _)| *known == layouts) {
                Some(at) => at,
                None => {
                    let found =
                        add_pattern(&mut plan, op, layouts, *axes, [local_pages, remote_pages])?
                            .map_err(|why| refusal(index, layouts.1, layouts.0, &why))?;
                    if recent.len() == RECENT_PATTERNS {
                        recent.remove(0);
                    }
                    recent.push((layouts, found));
                    recent.len() - 1
                }
            };
            let Some((added, remote)) = recent[at].1.as_ref().zip(key.key()) else { continue };
            let (key, base) = plan.add_key((cache, *device), remote)?;
            let first = added.first.plus(Pair::of(op, layer.start(), base));
            plan.add_descriptor(first, added.pattern, Label { key, item: index as u32 })?;
            plan.destinations.add(op.order(layer.start(), 0).0, &added.whole_destination)?;
        }
        plan.finish_arrays((cache, *device), Some(locals))?;
        Self::of(cache, *device, plan)
    }
}
