//! Copies of rows that lie a pitch apart, in two and three dimensions.

use super::copy::{Engine, FROM_DEVICE, Plan, TO_DEVICE};
use super::stream::LEGACY;
use crate::abi::{INVALID_HANDLE, INVALID_VALUE, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::driver::costs::Cost;

/// The value of the device attribute.
pub const MAX_PITCH: u64 = i32::MAX as u64;

const HOST: u32 = 1;
const DEVICE: u32 = 2;
const ARRAY: u32 = 3;
const UNIFIED: u32 = 4;

/// The fields of a side that say where its memory is.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Base {
    kind: u32,
    host: u64,
    device: u64,
    array: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Side2D {
    x: u64,
    y: u64,
    base: Base,
    pitch: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Side3D {
    x: u64,
    y: u64,
    z: u64,
    level: u64,
    base: Base,
    reserved: u64,
    pitch: u64,
    /// Rows from one slice to the next.
    height: u64,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy2D {
    pub from: Side2D,
    pub to: Side2D,
    pub width: u64,
    pub height: u64,
}

/// `CUDA_MEMCPY3D`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy3D {
    from: Side3D,
    to: Side3D,
    width: u64,
    height: u64,
    depth: u64,
}

const _: () = assert!(size_of::<Copy2D>() == 128 && size_of::<Copy3D>() == 200);

impl Side2D {
    pub fn unified(address: u64, pitch: u64) -> Self {
        let base = Base { kind: UNIFIED, device: address, ..Base::default() };
        Self { base, pitch, ..Self::default() }
    }
}

impl From<Copy2D> for Copy3D {
    fn from(Copy2D { from, to, width, height }: Copy2D) -> Self {
        let side = |Side2D { x, y, base, pitch }| Side3D { x, y, base, pitch, ..Side3D::default() };
        Self { from: side(from), to: side(to), width, height, depth: 1 }
    }
}

impl Side3D {
    /// The address of a row, counted from this side's origin.
    fn row(&self, y: u64, z: u64) -> Option<u64> {
        let base = if self.base.kind == HOST { self.base.host } else { self.base.device };
        let slices = self.z.checked_add(z)?.checked_mul(self.height)?;
        let rows = slices.checked_add(self.y)?.checked_add(y)?;
        rows.checked_mul(self.pitch)?.checked_add(self.x)?.checked_add(base)
    }

    /// The first address of a copy that is not empty, and the bytes from there to its end.
    fn extent(&self, copy: &Copy3D) -> Outcome<(u64, u64)> {
        // There is no call that makes an array.
        require(self.base.kind != ARRAY, INVALID_HANDLE)?;
        let is_one_row = copy.height == 1 && copy.depth == 1;
        let rows_fit = self.pitch >= self.x.saturating_add(copy.width);
        let slices_fit = self.height >= self.y.saturating_add(copy.height);
        require(
            (HOST..=UNIFIED).contains(&self.base.kind)
                && self.level | self.reserved == 0
                && self.pitch <= MAX_PITCH
                && (rows_fit || is_one_row && self.pitch == 0)
                && (slices_fit || copy.depth == 1 && self.height == 0),
            INVALID_VALUE,
        )?;
        let last = self.row(copy.height - 1, copy.depth - 1);
        let ends = self.row(0, 0).zip(last.and_then(|last| last.checked_add(copy.width)));
        ends.map(|(start, end)| (start, end - start)).ok_or(INVALID_VALUE)
    }
}

/// Validates a copy. There is no plan if it is complete already.
fn plan(engine: Engine, copy: Copy3D) -> Outcome<Option<Plan>> {
    if [copy.width, copy.height, copy.depth].contains(&0) {
        return Ok(None);
    }
    let mut is_permitted = true;
    for (side, need) in [(copy.to, engine.write), (copy.from, engine.read)] {
        // All rows of a side must be in one allocation.
        let (start, len) = side.extent(&copy)?;
        let span = engine.stream_ref.driver.span(start, len, need)?;
        is_permitted &= span.region.is_some() && span.len == len;
    }
    if is_permitted && engine.is_instant() {
        return Ok(None);
    }
    let declared = |side: Side3D, flag| if side.base.kind == DEVICE { flag } else { 0 };
    let sides = declared(copy.to, TO_DEVICE) | declared(copy.from, FROM_DEVICE);
    let mut plan = Plan::default();
    for (y, z) in (0..copy.depth).flat_map(|z| (0..copy.height).map(move |y| (y, z))) {
        let (to, from) = copy.to.row(y, z).zip(copy.from.row(y, z)).ok_or(INVALID_VALUE)?;
        plan.add(engine, to, from, copy.width, sides)?;
    }
    Ok(Some(plan))
}

pub fn queue<C: Copy + Into<Copy3D>>(
    driver: &'static Driver,
    copy: Ptr<C>,
    stream: u64,
) -> Outcome {
    driver.spend(Cost::Copy);
    let engine = Engine::new(driver, stream)?;
    plan(engine, copy.get()?.into())?.map_or(Ok(()), |plan| plan.submit(engine.stream_ref))
}

pub fn now<C: Copy + Into<Copy3D>>(driver: &'static Driver, copy: Ptr<C>) -> Outcome {
    let engine = Engine::new(driver, LEGACY)?;
    plan(engine, copy.get()?.into())?.map_or(Ok(()), |plan| plan.run_in_call(engine.stream_ref))
}
