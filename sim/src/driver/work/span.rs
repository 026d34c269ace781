//! From device addresses to bytes that the CPU can touch, with the checks that a GPU would make.

use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{ILLEGAL_ADDRESS, INVALID_VALUE, Outcome, require};
use crate::driver::Driver;
use crate::driver::memory::table::{Access, Facts, Region, RegionPin, kind};

/// The first stretch of a range that is contiguous for the CPU.
pub struct Span {
    pub bytes: u64,
    pub len: u64,
    /// `None` for pageable host memory.
    pub region: Option<(&'static Region, Facts)>,
}

/// The regions that one piece of queued work uses.
#[derive(Default)]
pub struct RegionPins(Vec<RegionPin>);

impl Driver {
    /// Fails, with a violation, if the range leaves its allocation or its first stretch is not
    /// mapped with the access needed. Leaving a VMM import may also poison the process.
    pub(super) fn span(&'static self, address: u64, len: u64, need: Access) -> Outcome<Span> {
        let refuse = |why| {
            Err(self
                .misuse(INVALID_VALUE, format_args!("accessed {len} bytes at {address:#x}, {why}")))
        };
        let is_vmm_import =
            |at| self.facts(at).is_some_and(|it| it.kind == kind::VMM && it.is_import != 0);
        let overrun = |from, why| match self.config.import_overrun_faults && is_vmm_import(from) {
            true => {
                refuse(why).inspect_err(|_| self.fault(ILLEGAL_ADDRESS)).or(Err(ILLEGAL_ADDRESS))
            }
            false => refuse(why),
        };
        let Some(region) = self.region_at(address) else {
            require(address != 0 && address.checked_add(len).is_some(), INVALID_VALUE)?;
            return Ok(Span { bytes: address, len, region: None });
        };
        let Some(facts) = region.facts_at(address) else {
            return overrun(address - 1, "which is not mapped");
        };
        if address.saturating_add(len) > facts.range_start + facts.range_size {
            return overrun(address, "past the end of the allocation");
        }
        if !region.permits(address, 0, need) {
            return refuse("to which the device has no such access");
        }
        let offset = address - facts.start;
        Ok(Span {
            bytes: facts.bytes + offset,
            len: len.min(facts.size - offset),
            region: Some((region, facts)),
        })
    }

    /// Faults on a fabric import whose exporter has died, if the machine plays that side.
    pub(super) fn check_exporter(&self, dies_with: u64) -> Outcome {
        require(dies_with == 0 || self.link.shared.process_is_alive(dies_with), ILLEGAL_ADDRESS)
    }
}

impl RegionPins {
    pub fn add(&mut self, region: &'static Region, facts: &Facts) {
        // Blocks come in runs over few regions, so the latest pins catch most repeats.
        if !self.0.iter().rev().take(4).any(|pin| pin.buffer_id == facts.buffer_id) {
            self.0.push(region.pin(facts.buffer_id));
        }
    }

    pub fn add_span(&mut self, span: &Span) {
        if let Some((region, facts)) = &span.region {
            self.add(region, facts);
        }
    }

    /// Faults if any region has gone since the work was queued.
    pub fn check(&self, driver: &Driver) -> Outcome {
        self.0.iter().try_for_each(|pin| {
            require(pin.is_mapped(), ILLEGAL_ADDRESS)?;
            driver.check_exporter(pin.region.facts.dies_with.load(Relaxed))
        })
    }
}
