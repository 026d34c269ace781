//! The registrations behind a share.

use std::sync::Arc;

use super::admit::admit;
use super::allocation::Allocation;
use super::end::Mappings;
use super::locate::{Covered, Located};
use super::sites::site_key;
use super::table::{Owner, TABLE};
use crate::key::KeyFlags;
use crate::{RegisterOptions, RemoteKey, Result};

/// A share's use of one allocation. It lasts until [`take_back`].
pub struct Loan {
    allocation: Arc<Allocation>,
    /// The serials of the share's own registration, and of the automatic one.
    serials: [u64; 2],
    may_stay_mapped: bool,
    opens_own_key: bool,
}

/// The keys of a loan.
pub struct LoanKeys {
    /// For receivers that hold the share. It outlasts the share, so that the next one is a hit.
    pub to_open: RemoteKey,
    /// For anyone. It ends with the share.
    pub own: RemoteKey,
}

/// Lends the allocation under the first of these sorted ranges. The keys span all the ranges in it,
/// whose number is also returned.
pub fn lend(
    ranges: &[(u64, u64)],
    options: RegisterOptions,
    allocator_caches: bool,
) -> Result<(Loan, LoanKeys, usize)> {
    let mut covered = Covered::none_of(ranges);
    let located = Located::covering(&mut covered)?;
    let (start, len) = (ranges[0].0, covered.end - ranges[0].0);
    let (mut table, allocation) = admit(options.apply_to(located))?;
    let flags = options.flags(&allocation);
    let own = RemoteKey { flags, ..table.add(&allocation, (start, len), false)? };
    let offset = (start - allocation.layout.base) as usize;
    let to_open = table.automatic(&allocation).and_then(|automatic| {
        automatic.key.slice(offset, len as usize).inspect(|_| automatic.shares += 1)
    });
    let to_open = to_open.inspect_err(|_| table.end([own.credential.serial], Mappings::Close))?;
    let serials = [own.credential.serial, to_open.credential.serial];
    // A cache entry is read-only or not for all who use it, so such a share has its own.
    let to_open = match options.is_read_only() {
        true => RemoteKey { flags: KeyFlags::READ_ONLY, ..own.clone() },
        false => to_open,
    };
    let may_stay_mapped = allocation.may_stay_mapped(len, allocator_caches);
    Ok((
        Loan { allocation, serials, may_stay_mapped, opens_own_key: options.is_read_only() },
        LoanKeys { to_open, own },
        covered.count,
    ))
}

/// Ends the loans of a share that no receiver holds, and drops its owner once the mappings that must
/// close have closed. Importers are asked about its own keys only if those were used.
pub fn take_back(loans: Vec<Loan>, keys_were_used: bool, owner: Owner) {
    let mut table = TABLE.lock();
    let device = loans.first().map_or(0, |loan| loan.allocation.device);
    for Loan { allocation, serials: [own, automatic], may_stay_mapped, opens_own_key } in loans {
        let site = site_key(&allocation.layout);
        let found = table.sites.get_mut(&site).and_then(|site| site.automatic.as_mut());
        if let Some(found) = found.filter(|found| found.key.credential.serial == automatic) {
            found.shares -= 1;
        }
        if let Some(record) = table.records.get_mut(&own) {
            (record.is_known, record.owner) =
                (keys_were_used || opens_own_key, Some(owner.clone()));
        }
        table.end([own], if may_stay_mapped { Mappings::Keep } else { Mappings::Close });
    }
    table.drop_owner(owner, device);
}
