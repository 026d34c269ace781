//! What this process has registered, and who has it open. No driver call is made under the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use super::admit::Recent;
use super::allocation::Allocation;
use super::sites::{Automatic, Site, SiteKey, site_key};
use super::sleep::Sleep;
use super::sweep::Schedule;
use crate::cleanup;
use crate::handle::Layout;
use crate::os::tables::remove_and_shrink;
use crate::peer::{self, Client, Importer, LiveRow, ProcessStatus, Registered};
use crate::{RemoteKey, Result};

pub static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(|| {
    cleanup::join(&Registrations);
    peer::serve_with(&Registrations);
    peer::report_with(report);
    Mutex::default()
});
/// Notified when a revocation has completed or is held up, and when an owner has been dropped.
pub static CHANGED: Condvar = Condvar::new();

/// The exporter, as the layers below know it.
pub struct Registrations;

/// Keeps memory allocated until the last record that has it is gone.
pub type Owner = Arc<Box<dyn Send + Sync>>;

#[derive(Default)]
pub struct Table {
    /// By serial. A record goes when it has ended, and nothing holds it up.
    pub records: HashMap<u64, Record>,
    /// The records that have ended, and still wait for something.
    pub ending: BTreeSet<u64>,
    /// The allocations that have a live registration.
    pub sites: BTreeMap<SiteKey, Site>,
    /// The client tokens and grants on each allocation that has any.
    pub grants: HashMap<SiteKey, HashSet<(u64, u64)>>,
    /// By client token, for the clients that have a grant or owe an answer.
    pub holdings: HashMap<u64, Holdings>,
    /// Owners that a background thread has yet to drop.
    pub owners_dropping: usize,
    pub recent: Recent,
    pub sweep: Schedule,
}

/// A registration, or a *ticket*: a record that was never live, and only waits for importers.
pub struct Record {
    pub allocation: Arc<Allocation>,
    /// `None` once it has ended.
    pub row: Option<LiveRow>,
    /// Where it is among its site's serials, until then.
    pub position: usize,
    pub address: u64,
    pub len: u64,
    /// The tokens of the clients that have been told of its end, and have yet to let go.
    pub awaited: SmallVec<[u64; 2]>,
    /// Exports under way, perhaps for a client that has gone, and records that must go before it.
    pub blockers: usize,
    /// A record that this one is a blocker of.
    pub blocks: Option<u64>,
    /// Whether its key may be in use. Otherwise no importer need hear of its end.
    pub is_known: bool,
    /// Whether the host made it with `register`.
    pub is_from_register: bool,
    /// Once it has been suspended.
    pub sleep: Option<Box<Sleep>>,
    /// Whether the end of its revocation is an event.
    pub announce: bool,
    pub owner: Option<Owner>,
}

impl Record {
    pub fn ticket(allocation: &Arc<Allocation>) -> Self {
        Self {
            allocation: allocation.clone(),
            row: None,
            position: 0,
            address: 0,
            len: 0,
            awaited: SmallVec::new(),
            blockers: 0,
            blocks: None,
            is_known: true,
            is_from_register: false,
            sleep: None,
            announce: false,
            owner: None,
        }
    }

    /// The ticket of its suspension, while it is suspended.
    pub fn suspension(&self) -> Option<u64> {
        self.sleep.as_ref()?.ticket
    }
}

pub struct Holdings {
    pub client: Arc<Client>,
    /// The allocation of each grant, and the registration that it was asked for by.
    pub grants: HashMap<u64, (Arc<Allocation>, u64)>,
    /// The ended registrations that it has yet to let go of.
    pub owed: HashSet<u64>,
}

impl Table {
    pub fn live(&self, serial: u64) -> Option<&Record> {
        self.records.get(&serial).filter(|record| record.row.is_some())
    }

    /// Registers a range of an allocation.
    pub fn add(
        &mut self,
        allocation: &Arc<Allocation>,
        (address, len): (u64, u64),
        is_from_register: bool,
    ) -> Result<RemoteKey> {
        let Layout { id, kind, .. } = allocation.layout;
        let (row, credential) =
            LiveRow::new(Registered { allocation: id, address, len }.to_facts())?;
        let new =
            || Site { allocation: allocation.clone(), serials: SmallVec::new(), automatic: None };
        let site = self.sites.entry(site_key(&allocation.layout)).or_insert_with(new);
        let (row, position) = (Some(row), site.serials.len());
        let record = Record {
            row,
            position,
            address,
            len,
            is_from_register,
            ..Record::ticket(&site.allocation)
        };
        site.serials.push(credential.serial);
        self.records.insert(credential.serial, record);
        Ok(RemoteKey::watched(credential, (address, len), kind, allocation.gpu))
    }

    /// The allocation's automatic registration, which is made if need be.
    pub fn automatic(&mut self, allocation: &Arc<Allocation>) -> Result<&mut Automatic> {
        let (layout, site) = (allocation.layout, site_key(&allocation.layout));
        let is_missing = self.sites.get(&site).is_none_or(|site| site.automatic.is_none());
        let key = is_missing
            .then(|| self.add(allocation, (layout.base, layout.len), false))
            .transpose()?;
        let automatic = &mut self.sites.get_mut(&site).expect("it has a registration").automatic;
        if let Some(key) = key {
            let last_use = Instant::now();
            *automatic =
                Some(Box::new(Automatic { key, is_given_out: false, shares: 0, last_use }));
        }
        Ok(automatic.as_mut().expect("it was there, or has just been made"))
    }

    /// Records a grant on the allocation of a live registration.
    pub fn add_grant(
        &mut self,
        client: &Arc<Client>,
        grant: u64,
        allocation: &Arc<Allocation>,
        serial: u64,
    ) {
        if self
            .grants
            .entry(site_key(&allocation.layout))
            .or_default()
            .insert((client.token(), grant))
        {
            client.grants.fetch_add(1, Relaxed);
            client.has_imported.store(true, Relaxed);
            let new = || Holdings {
                client: client.clone(),
                grants: HashMap::new(),
                owed: HashSet::new(),
            };
            let holdings = self.holdings.entry(client.token()).or_insert_with(new);
            holdings.grants.insert(grant, (allocation.clone(), serial));
        }
    }

    /// A grant's allocation, and the registration that it was asked for by.
    pub fn granted(&self, client: &Client, grant: u64) -> Option<(&Arc<Allocation>, u64)> {
        let (allocation, serial) = self.holdings.get(&client.token())?.grants.get(&grant)?;
        // It may have been registered anew since.
        let site = self.sites.get(&site_key(&allocation.layout));
        Some((site.map_or(allocation, |site| &site.allocation), *serial))
    }

    /// Has `ticket`, a record that is not live, wait for each importer that has its allocation open.
    /// Returns their tokens.
    pub fn await_importers(&mut self, ticket: u64) -> &[u64] {
        let Some(record) = self.records.get_mut(&ticket) else { return &[] };
        for (token, _) in
            self.grants.get(&site_key(&record.allocation.layout)).into_iter().flatten()
        {
            if self.holdings.get_mut(token).is_some_and(|holdings| holdings.owed.insert(ticket)) {
                record.awaited.push(*token);
            }
        }
        &record.awaited
    }

    pub fn remove_grant(&mut self, client: &Client, grant: u64) {
        let token = client.token();
        let Some(holdings) = self.holdings.get_mut(&token) else { return };
        let Some((allocation, _)) = remove_and_shrink(&mut holdings.grants, &grant) else { return };
        let site = site_key(&allocation.layout);
        client.grants.fetch_sub(1, Relaxed);
        if self
            .grants
            .get_mut(&site)
            .is_some_and(|all| all.remove(&(token, grant)) && all.is_empty())
        {
            remove_and_shrink(&mut self.grants, &site);
        }
        self.forget_if_done(token);
    }

    pub fn forget_if_done(&mut self, token: u64) {
        if self.holdings.get(&token).is_some_and(|it| it.grants.is_empty() && it.owed.is_empty()) {
            self.holdings.remove(&token);
        }
    }
}

/// A registration of the allocation that one of this process's portable keys names.
pub fn serial_behind(layout: &Layout) -> Option<u64> {
    let table = TABLE.lock();
    // The second word of its id changes with its pages.
    let (class, base, [id, _]) = site_key(layout);
    let (_, site) =
        table.sites.range((class, base, [id, 0])..=(class, base, [id, u64::MAX])).next()?;
    site.serials.first().copied().filter(|_| site.allocation.layout.len == layout.len)
}

fn report(status: &mut ProcessStatus) {
    let table = TABLE.lock();
    let importer = |Holdings { client, grants, owed }: &Holdings| {
        let open: HashSet<SiteKey> = grants.values().map(|(it, _)| site_key(&it.layout)).collect();
        let live = open.iter().filter_map(|site| table.sites.get(site));
        let serials = live.flat_map(|site| &site.serials).chain(owed);
        let lens = serials.filter_map(|serial| Some(table.records.get(serial)?.len));
        let lens = Vec::from_iter(lens.filter(|len| *len > 0));
        Importer {
            peer: client.peer(),
            registrations: lens.len() as u64,
            bytes: lens.iter().sum(),
            revoking: owed.len() as u64,
        }
    };
    status.registrations = table.records.values().filter(|record| record.len > 0).count() as u64;
    status.registered_bytes = table.records.values().map(|record| record.len).sum();
    status.importers = table.holdings.values().map(importer).collect();
}
