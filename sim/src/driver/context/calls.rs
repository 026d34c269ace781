//! The driver's calls on contexts.

use std::sync::atomic::Ordering::Relaxed;

use super::{Context, STACK, Stack};
use crate::abi::{INVALID_CONTEXT, INVALID_VALUE, NOT_SUPPORTED, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::sys::locked;

pub fn retain_primary(driver: &Driver, out: Ptr<u64>, device: i32) -> Outcome {
    let context = driver.primary(device)?;
    out.set(context.handle())?;
    let mut last_id = locked(&driver.contexts.last_id);
    driver.activate(context, &mut last_id);
    context.retains.fetch_add(1, Relaxed);
    driver.resources().primary_retains[context.ordinal()].add(1);
    Ok(())
}

pub fn release_primary(driver: &Driver, device: i32) -> Outcome {
    let context = driver.primary(device)?;
    let _changing = locked(&driver.contexts.last_id);
    if context.retains.load(Relaxed) == 0 {
        return Err(driver.misuse(
            INVALID_CONTEXT,
            format_args!("released the primary context of device {device}, which was not retained"),
        ));
    }
    driver.resources().primary_retains[context.ordinal()].sub(1);
    if context.retains.fetch_sub(1, Relaxed) == 1 {
        driver.deactivate(context);
    }
    Ok(())
}

pub fn reset_primary(driver: &Driver, device: i32) -> Outcome {
    let _changing = locked(&driver.contexts.last_id);
    driver.deactivate(driver.primary(device)?);
    Ok(())
}

pub fn primary_state(driver: &Driver, device: i32, flags: Ptr<u32>, active: Ptr<i32>) -> Outcome {
    let context = driver.primary(device)?;
    active.set((context.id() != 0).into())?;
    flags.set(context.flags.load(Relaxed))
}

pub fn create(driver: &'static Driver, out: Ptr<u64>, flags: u32, device: i32) -> Outcome {
    out.check()?;
    let context = driver.context(driver.contexts.add(device as usize, driver.gpu(device)?)?)?;
    context.flags.store(flags, Relaxed);
    STACK.with(|stack| stack.push(context))?;
    driver.activate(context, &mut locked(&driver.contexts.last_id));
    out.set(context.handle())
}

/// The parameters ask for an affinity or for sharing with graphics, and neither is simulated.
pub fn create_with_parameters(
    driver: &'static Driver,
    out: Ptr<u64>,
    parameters: Ptr<[u64; 3]>,
    flags: u32,
    device: i32,
) -> Outcome {
    require(matches!(parameters.get(), Err(_) | Ok([0, _, 0])), NOT_SUPPORTED)?;
    create(driver, out, flags, device)
}

pub fn destroy(driver: &Driver, handle: u64) -> Outcome {
    require(!driver.contexts.primaries.contains(&handle), INVALID_CONTEXT)?;
    let context = driver.contexts.slab.retire(handle).ok_or(INVALID_CONTEXT)?;
    STACK.with(|stack| stack.top().filter(|top| top.handle() == handle).and_then(|_| stack.pop()));
    let _changing = locked(&driver.contexts.last_id);
    driver.deactivate(context);
    Ok(())
}

#[inline]
pub fn push(driver: &'static Driver, handle: u64) -> Outcome {
    require(handle != 0, INVALID_VALUE)?;
    let context = driver.context(handle)?;
    STACK.with(|stack| stack.push(context))
}

#[inline]
pub fn pop(driver: &Driver, out: Ptr<u64>) -> Outcome {
    let context = STACK
        .with(Stack::pop)
        .ok_or_else(|| driver.misuse(INVALID_CONTEXT, "popped an empty context stack"))?;
    out.set_unless_null(context.handle());
    Ok(())
}

pub fn get_current(_: &Driver, out: Ptr<u64>) -> Outcome {
    out.set(STACK.with(Stack::top).map_or(0, Context::handle))
}

pub fn set_current(driver: &'static Driver, handle: u64) -> Outcome {
    let context = (handle != 0).then(|| driver.context(handle)).transpose()?;
    STACK.with(|stack| {
        stack.pop();
        context.map_or(Ok(()), |context| stack.push(context))
    })
}

pub fn id(driver: &Driver, handle: u64, out: Ptr<u64>) -> Outcome {
    out.set(driver.context_or_current(handle)?.id())
}

pub fn device(driver: &Driver, out: Ptr<i32>, handle: u64) -> Outcome {
    out.set(driver.context_or_current(handle)?.ordinal() as i32)
}

pub fn current_device(driver: &Driver, out: Ptr<i32>) -> Outcome {
    device(driver, out, 0)
}

/// The flags tune scheduling, which the simulator has none of.
pub fn set_flags(driver: &Driver, flags: u32) -> Outcome {
    driver.current().map(|context| context.flags.store(flags, Relaxed))
}

pub fn flags(driver: &Driver, out: Ptr<u32>) -> Outcome {
    out.set(driver.current()?.flags.load(Relaxed))
}

pub fn synchronize(driver: &Driver, handle: u64) -> Outcome {
    let context = driver.context_or_current(handle)?;
    driver.captures.check_context_wait(driver, context.id())?;
    driver.drain(context)
}

pub fn synchronize_current(driver: &Driver) -> Outcome {
    synchronize(driver, 0)
}
