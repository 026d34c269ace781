//! `cuMemcpyBatchAsync`, with either of its signatures.

#![allow(clippy::too_many_arguments, reason = "the signatures are the driver's")]

use super::copy::{Engine, INFERRED, Plan};
use super::stream::LEGACY;
use crate::abi::{
    CopyAttributes, INVALID_CONTEXT, INVALID_VALUE, NOT_SUPPORTED, Outcome, Ptr, require,
};
use crate::api::lookup::since;
use crate::driver::Driver;
use crate::driver::costs::Cost;
use crate::driver::memory::table::{Access, Region};

pub fn with_fail_index(
    driver: &'static Driver,
    to: Ptr<u64>,
    from: Ptr<u64>,
    lens: Ptr<u64>,
    count: usize,
    attributes: Ptr<CopyAttributes>,
    starts: Ptr<usize>,
    runs: usize,
    failed: Ptr<usize>,
    stream: u64,
) -> Outcome {
    require(driver.config.driver_version >= since("cuMemcpyBatchAsync"), NOT_SUPPORTED)?;
    let mut at_fault = usize::MAX;
    let outcome = check_attributes(attributes, starts, runs, count)
        .and_then(|()| copy(driver, [to, from, lens], count, stream, &mut at_fault));
    outcome.inspect_err(|_| failed.set_unless_null(at_fault))
}

pub fn without_fail_index(
    driver: &'static Driver,
    to: Ptr<u64>,
    from: Ptr<u64>,
    lens: Ptr<u64>,
    count: usize,
    attributes: Ptr<CopyAttributes>,
    starts: Ptr<usize>,
    runs: usize,
    stream: u64,
) -> Outcome {
    require(driver.config.driver_version >= since("cuMemcpyBatchAsync_v2"), NOT_SUPPORTED)?;
    check_attributes(attributes, starts, runs, count)?;
    copy(driver, [to, from, lens], count, stream, &mut 0)
}

fn check_attributes(
    attributes: Ptr<CopyAttributes>,
    starts: Ptr<usize>,
    runs: usize,
    count: usize,
) -> Outcome {
    require((1..=count).contains(&runs), INVALID_VALUE)?;
    let starts = starts.slice(runs)?;
    require(
        starts[0] == 0 && starts.is_sorted_by(|a, b| a < b) && starts[runs - 1] < count,
        INVALID_VALUE,
    )?;
    require(
        attributes.slice(runs)?.iter().all(|run| (1..=3).contains(&run.source_order)),
        INVALID_VALUE,
    )
}

fn copy(
    driver: &'static Driver,
    columns: [Ptr<u64>; 3],
    count: usize,
    stream: u64,
    at_fault: &mut usize,
) -> Outcome {
    require(stream > LEGACY, INVALID_VALUE)?;
    driver.current().map_err(|code| if code == INVALID_CONTEXT { INVALID_VALUE } else { code })?;
    driver.spend(Cost::Batch(count));
    let engine = Engine::new(driver, stream)?;
    driver.captures.refuse(engine.stream_ref, "given a batch copy")?;
    if count > driver.config.max_batch {
        driver.link.violation(format_args!(
            "a batch of {count} copies exceeds the {} that are safe",
            driver.config.max_batch
        ));
    }
    let (to, from, lens) =
        (columns[0].slice(count)?, columns[1].slice(count)?, columns[2].slice(count)?);
    let is_instant = engine.is_instant();
    if is_instant
        && all_permitted(driver, to, lens, engine.write)
        && all_permitted(driver, from, lens, engine.read)
    {
        return Ok(());
    }
    let mut plan = Plan::default();
    let checked = (0..count).try_for_each(|index| {
        let (to, from, len) = (to[index], from[index], lens[index]);
        let checked = require(len != 0, INVALID_VALUE).and_then(|()| match is_instant {
            true => engine.walk(to, from, len, INFERRED, |_, _, _| ()),
            false => plan.add(engine, to, from, len, INFERRED),
        });
        checked.inspect_err(|_| *at_fault = index)
    });
    // The copies before a bad one run, although the call fails.
    let has_work = !is_instant && (checked.is_ok() || *at_fault > 0);
    checked.and(if has_work { plan.submit(engine.stream_ref) } else { Ok(()) })
}

/// The quick check of one side. False means only that the full one has to decide.
fn all_permitted(driver: &'static Driver, addresses: &[u64], lens: &[u64], need: Access) -> bool {
    // Finding host memory takes a lock, so the latest range is remembered.
    let mut host = 0..0;
    let done = driver.table.count_permitted(addresses, lens, need);
    addresses[done..].iter().zip(&lens[done..]).all(|(&address, &len)| {
        match driver.table.find(address) {
            _ if len == 0 => false,
            Some(region) => {
                region.permits(address, len, need)
                    || crosses_into_next_chunk(driver, region, address, len, need)
            }
            None => {
                if !host.contains(&address) {
                    host = host_range(driver, address);
                }
                address.saturating_add(len) <= host.end
            }
        }
    })
}

#[cold]
fn host_range(driver: &Driver, address: u64) -> std::ops::Range<u64> {
    driver.facts(address).map_or(0..0, |facts| facts.start..facts.start + facts.size)
}

#[cold]
fn crosses_into_next_chunk(
    driver: &Driver,
    region: &Region,
    address: u64,
    len: u64,
    need: Access,
) -> bool {
    region.facts_at(address).is_some_and(|facts| {
        let (next, end) = (facts.start + facts.size, address.saturating_add(len));
        let in_range =
            region.permits(address, 0, need) && end <= facts.range_start + facts.range_size;
        in_range
            && driver
                .table
                .find(next)
                .is_some_and(|region| region.permits(next, end.saturating_sub(next), need))
    })
}
