//! What `page_size` means for arrays that have a dtype and a shape.
//!
//! A page of so many bytes is a part of each array. The two parts must have one shape, and must be
//! all that a page number stands for. If their elements are also in one order, bytes are copied.

use cuda_ipc_cache::{Error, Layout};
use smallvec::SmallVec;

/// How pages can be copied: as bytes, along an axis, or either way.
#[derive(Clone, Copy)]
pub struct PageCopy {
    pub as_bytes: bool,
    /// The axis of both arrays whose indices are the page numbers.
    pub axis: Option<usize>,
}

const USE_AXIS: &str = "give axis= in place of page_size=, or view both as uint8 to copy bytes";

/// What suits all layers at once. `pages` are the local and the remote page numbers.
pub fn how_to_copy<'a>(
    layers: impl Iterator<Item = (&'a Layout, &'a Layout)>,
    page_size: u64,
    pages: [&[i64]; 2],
) -> Result<PageCopy, Error> {
    let (mut all, mut last) = (None::<PageCopy>, None);
    for (index, (local, remote)) in layers.enumerate() {
        if page_size == 0 || last.replace((local, remote)) == Some((local, remote)) {
            continue;
        }
        let both = how_to_copy_layer(local, remote, page_size, pages).and_then(
            |PageCopy { as_bytes, axis }| {
                let as_bytes = as_bytes && all.is_none_or(|all| all.as_bytes);
                let axis = axis.filter(|_| all.is_none_or(|all| all.axis == axis));
                (as_bytes || axis.is_some())
                    .then_some(PageCopy { as_bytes, axis })
                    .ok_or(UNLIKE_ORDER)
            },
        );
        all = Some(both.map_err(|why| {
            let reason =
                format!("its key is {remote} and its local array is {local}: {why}; {USE_AXIS}");
            Error::InvalidArray { index, name: index.to_string().into(), reason: reason.into() }
        })?);
    }
    Ok(all.unwrap_or(PageCopy { as_bytes: true, axis: None }))
}

const UNLIKE_ORDER: &str = "the elements of a page are in unlike orders";

fn how_to_copy_layer(
    local: &Layout,
    remote: &Layout,
    page_size: u64,
    pages: [&[i64]; 2],
) -> Result<PageCopy, &'static str> {
    if !(local.is_dense() && remote.is_dense()) {
        return Err("there are gaps between the elements");
    } else if local.is_bytes() || remote.is_bytes() {
        return Ok(PageCopy { as_bytes: true, axis: None });
    } else if local.dtype() != remote.dtype() {
        return Err("the dtypes differ, and nothing is converted");
    }
    let (ours, theirs) =
        (Page::of(local, page_size, pages[0])?, Page::of(remote, page_size, pages[1])?);
    if !ours.steps.iter().map(|it| it.0).eq(theirs.steps.iter().map(|it| it.0)) {
        return Err("a page of this size has unlike shapes in the two");
    }
    Ok(PageCopy {
        as_bytes: ours.steps == theirs.steps,
        axis: ours.axis.filter(|_| ours.axis == theirs.axis),
    })
}

/// One page of a dense array.
struct Page {
    /// The size and stride of each axis within it.
    steps: SmallVec<[(u64, i64); 5]>,
    /// The array's axis that has one page at each index, if there is one.
    axis: Option<usize>,
}

impl Page {
    fn of(layout: &Layout, page_size: u64, listed: &[i64]) -> Result<Self, &'static str> {
        let (mut steps, mut outer) = (SmallVec::new(), SmallVec::<[_; 5]>::new());
        let mut len = layout.dtype().size() as u64;
        for (axis, (&size, &stride)) in layout.shape().iter().zip(layout.strides()).enumerate() {
            let within = page_size.checked_div(stride.unsigned_abs()).unwrap_or(1).min(size as u64);
            if within > 1 {
                steps.push((within, stride));
                len *= within;
            }
            if within.max(1) < size as u64 {
                outer.push((axis, size as u64, stride));
            }
        }
        outer.sort_by_key(|(_, _, stride)| stride.unsigned_abs());
        // A page that is larger than the array is reported as a bad block.
        if len != page_size && page_size <= layout.span() {
            return Err("a page of this size is no whole part of the array");
        }
        match outer[..] {
            [(axis, _, stride)] => {
                Ok(Self { steps, axis: (stride as u64 == page_size).then_some(axis) })
            }
            [_, .., (_, size, stride)]
                if !repeats(listed, size, stride.unsigned_abs(), page_size) =>
            {
                Err(
                    "pages of this size lie along more than one axis, so a part of each would be left out",
                )
            }
            _ => Ok(Self { steps, axis: None }),
        }
    }
}

/// Whether the same pages are listed for each of `size` parts that are `stride` bytes long, as by a
/// caller who has counted in the K and the V half of a cache.
fn repeats(listed: &[i64], size: u64, stride: u64, page_size: u64) -> bool {
    let per_part = stride / page_size;
    // A list that is too long to sort is refused.
    let Ok(mut places) = super::column::with_capacity(listed.len()) else { return false };
    places.extend(listed.iter().map(|it| (*it as u64 % per_part, *it)));
    places.sort_unstable();
    places.dedup();
    stride.is_multiple_of(page_size)
        && places.chunk_by(|a, b| a.0 == b.0).all(|same| same.len() as u64 == size)
}
