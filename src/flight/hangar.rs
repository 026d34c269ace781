//! The flights and streams of each device that are free for reuse.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Flight;
use crate::ctx::{Context, OwnedStream};
use crate::{Result, life};

const MAX_FREE: usize = 1024;
/// Flights share streams only once more than this many have been in the air together.
const MAX_STREAMS: usize = 64;

#[derive(Default)]
struct Hangar {
    free: Vec<Arc<Flight>>,
    streams: Vec<Arc<OwnedStream>>,
    shared: usize,
}

static HANGARS: Mutex<Vec<Hangar>> = Mutex::new(Vec::new());

fn of(hangars: &mut Vec<Hangar>, device: usize) -> &mut Hangar {
    if hangars.len() <= device {
        hangars.resize_with(device + 1, Hangar::default);
    }
    &mut hangars[device]
}

#[inline]
pub fn take(device: usize) -> Result<Arc<Flight>> {
    let free = HANGARS.lock().get_mut(device).and_then(|hangar| hangar.free.pop());
    match free {
        Some(flight) if !flight.event.context.is_forgotten() => Ok(flight),
        stale => build(device, stale),
    }
}

#[cold]
fn build(device: usize, stale: Option<Arc<Flight>>) -> Result<Arc<Flight>> {
    if stale.is_some() {
        forget(Some(device));
    }
    Flight::new(&Context::of(device)?).map(Arc::new)
}

#[inline]
pub fn put_back(flight: Arc<Flight>) {
    let mut hangars = HANGARS.lock();
    let free = &mut of(&mut hangars, flight.event.context.ordinal).free;
    // Otherwise it is destroyed on return, after the unlock.
    if free.len() < MAX_FREE && !life::is(life::SHUT_DOWN) {
        free.push(flight);
    }
}

#[cold]
pub fn stream(context: &Arc<Context>) -> Result<Arc<OwnedStream>> {
    let mut hangars = HANGARS.lock();
    let Hangar { streams, shared, .. } = of(&mut hangars, context.ordinal);
    let ours = || streams.iter().filter(|stream| stream.context.id == context.id);
    if let Some(unused) = ours().find(|stream| Arc::strong_count(stream) == 1) {
        return Ok(unused.clone());
    }
    if ours().count() >= MAX_STREAMS {
        *shared += 1;
        if let Some(stream) = ours().nth(*shared % MAX_STREAMS) {
            return Ok(stream.clone());
        }
    }
    drop(hangars);
    let stream = Arc::new(OwnedStream::new(context)?);
    let mut hangars = HANGARS.lock();
    if !life::is(life::SHUT_DOWN) {
        of(&mut hangars, context.ordinal).streams.push(stream.clone());
    }
    Ok(stream)
}

/// Destroys what is free on one device, or on all.
pub fn forget(device: Option<usize>) {
    let mut hangars = HANGARS.lock();
    let chosen = hangars.iter_mut().enumerate().filter(|(i, _)| device.is_none_or(|d| d == *i));
    let emptied: Vec<_> = chosen.map(|(_, hangar)| std::mem::take(hangar)).collect();
    drop(hangars);
    drop(emptied);
}
