//! Calls on devices and contexts.

use super::{DeviceAttribute, RawContext};
use crate::Result;

/// The driver's CUDA version, as 1000 × major + 10 × minor.
pub fn version() -> Result<i32> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuDriverGetVersion(_)) }
}

pub fn device_count() -> Result<usize> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuDeviceGetCount(_)) }.map(|count: i32| count as usize)
}

pub fn device(ordinal: usize) -> Result<i32> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuDeviceGet(_, ordinal as i32)) }
}

pub fn device_name(device: i32) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than the length passed.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
    let end = name.iter().position(|&byte| byte == 0).unwrap_or(name.len());
    Ok(String::from_utf8_lossy(&name[..end]).into())
}

pub fn device_uuid(device: i32) -> Result<[u8; 16]> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuDeviceGetUuid_v2(_, device)) }
}

/// An attribute that is newer than the driver reads as 0.
pub fn device_attribute(device: i32, attribute: DeviceAttribute) -> Result<u32> {
    // SAFETY: the only pointer is the output.
    match unsafe { get!(cuDeviceGetAttribute(_, attribute, device)) } {
        Err(error) if error.driver_code() == Some(super::DriverCode::INVALID_VALUE) => Ok(0),
        value => value.map(|value: i32| value as u32),
    }
}

pub fn can_access_peer(device: i32, peer: i32) -> Result<bool> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuDeviceCanAccessPeer(_, device, peer)) }.map(|answer: i32| answer != 0)
}

pub fn retain_primary(device: i32) -> Result<RawContext> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuDevicePrimaryCtxRetain(_, device)) }
}

/// # Safety
/// Pairs with one [`retain_primary`], whose context the caller no longer uses.
pub unsafe fn release_primary(device: i32) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) }
}

/// Null if the thread has none.
#[inline(always)]
pub fn current_context() -> Result<RawContext> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuCtxGetCurrent(_)) }
}

/// Needs a context.
#[inline]
pub fn context_device() -> Result<i32> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuCtxGetDevice(_)) }
}

/// Waits for every stream of the current context.
pub fn context_synchronize() -> Result<()> {
    // SAFETY: no pointers are passed.
    unsafe { call!(cuCtxSynchronize()) }
}

pub fn context_id(context: RawContext) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the context is retained, and the other pointer is the output.
    unsafe { call!(cuCtxGetId(context, &mut id)) }.map(|()| id)
}

#[inline]
pub fn push_context(context: RawContext) -> Result<()> {
    // SAFETY: the context is retained, by us or by the host that passed its stream or memory.
    unsafe { call!(cuCtxPushCurrent_v2(context)) }
}

#[inline]
pub fn pop_context() -> Result<RawContext> {
    // SAFETY: the only pointer is the output.
    unsafe { get!(cuCtxPopCurrent_v2(_)) }
}

/// Lets the current context reach the legacy memory of `owner`.
pub fn enable_peer_access(owner: RawContext) -> Result<()> {
    // SAFETY: `owner` owns a live allocation, so it is alive.
    match unsafe { call!(cuCtxEnablePeerAccess(owner, 0)) } {
        Err(e) if e.driver_code() == Some(super::DriverCode::PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
        result => result,
    }
}

/// Sets this thread's capture mode and returns the old one.
#[inline(always)]
pub fn exchange_capture_mode(mut mode: i32) -> Result<i32> {
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| mode)
}
