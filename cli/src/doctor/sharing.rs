//! The checks that take two processes, from the importer's side.

use cuda_ipc_cache::{Kind, Notifier, PeerAddress};

use super::check::{Check, Status};
use crate::args::Doctor;
use crate::driver::Driver;
use crate::failure::{Class, Failure, Result};
use crate::link::{Link, Request};
use crate::trial;

pub fn checks(link: &mut Link, driver: &Driver, options: &Doctor) -> Result<Vec<Check>> {
    let mut checks = match reach(link) {
        Ok(()) => vec![Check::ok("socket", "the exporter answers")],
        Err(failure) if matches!(failure.class, Class::Disconnected | Class::Usage) => {
            return Err(failure);
        }
        // Every kind would fail for this same reason.
        Err(failure) => return Ok(vec![Check::failed("socket", &failure.message)]),
    };
    let (device, required) = (options.gpus.device, &options.kinds);
    for kind in Kind::ALL.into_iter().filter(|kind| required.is_empty() || required.contains(kind))
    {
        let Err(failure) = trial::share(link, kind, device) else {
            checks.push(Check::ok(kind.name(), "works: mapped, read, written and taken back"));
            continue;
        };
        // A GPU that claims a kind and then refuses it lacks only an IMEX channel.
        let claimed = driver.info.devices[device].kinds.contains(&kind);
        let status = match failure.class {
            Class::Disconnected => {
                let message = format!("with {kind} memory, {}", failure.message);
                return Err(Failure::new(Class::Disconnected, message));
            }
            Class::Unavailable if required.is_empty() && claimed => Status::Warning,
            Class::Unavailable if required.is_empty() => Status::Absent,
            _ => Status::Failed,
        };
        checks.push(Check::new(kind.name(), status, &failure.message));
    }
    Ok(checks)
}

/// Checks the socket alone: a mailbox uses the same one as a key does, and needs no GPU.
fn reach(link: &mut Link) -> Result<()> {
    let address: Vec<u8> = link.ask(&Request::Mailbox)?;
    Ok(Notifier::connect(&PeerAddress::from_bytes(&address)?).map(drop)?)
}
