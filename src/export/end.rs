//! Ends registrations: bars them in the live table, tells the importers that have their allocations
//! open, and drops each record once those have let go. Nothing here waits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::sites::site_key;
use super::sweep;
use super::table::{CHANGED, Owner, Record, Registrations, TABLE, Table};
use crate::cleanup::Teardown;
use crate::handle::Layout;
use crate::peer::{Client, EndedKey, Refusal, Reply};
use crate::scheduler::Queue;
use crate::{Event, KeyId, events, runtime};

/// What becomes of importers' mappings when a registration ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Mappings {
    /// They close, unless another registration needs them.
    Close,
    /// They stay for a while, under the automatic registration.
    Keep,
}

/// What each client is to be told, by its token.
type News = BTreeMap<u64, Vec<EndedKey>>;

impl Table {
    pub fn end(&mut self, serials: impl IntoIterator<Item = u64>, mappings: Mappings) {
        let mut news = News::new();
        serials.into_iter().for_each(|serial| self.end_one(serial, mappings, &mut news));
        for (token, keys) in news {
            self.holdings[&token].client.ask(&keys, Reply::KeysEnded);
        }
    }

    /// Ends every registration of an allocation that has been freed. Returns how many.
    pub fn end_site(&mut self, layout: &Layout) -> usize {
        let serials = self.sites.get(&site_key(layout)).map(|site| site.serials.clone());
        let serials = serials.unwrap_or_default();
        self.end(serials.iter().copied(), Mappings::Close);
        serials.len()
    }

    fn end_one(&mut self, serial: u64, mappings: Mappings, news: &mut News) {
        let Some(record) = self.live(serial) else { return };
        let is_mapped = || self.grants.contains_key(&site_key(&record.allocation.layout));
        let (keeps, mut successor) = (mappings == Mappings::Keep && is_mapped(), None);
        if keeps && let Ok(automatic) = self.automatic(&record.allocation.clone()) {
            automatic.last_use = Instant::now();
            successor = Some((automatic.key.credential.serial, automatic.key.credential.secret));
            sweep::keep_going(self, true);
        }
        let spare = self.take_off_site(serial).filter(|_| !keeps);
        let Some(record) = self.records.get_mut(&serial) else { return };
        record.row = None;
        // The host may free the allocation next, so what was kept for its next use must close first.
        record.blockers += usize::from(spare.is_some());
        let (key, sleep) = (EndedKey { serial, successor }, record.sleep.take());
        let awaited = if record.is_known { self.await_importers(serial) } else { &[] };
        awaited.iter().for_each(|token| news.entry(*token).or_default().push(key));
        if let Some(mut sleep) = sleep {
            let others = sleep.clients().filter(|client| !awaited.contains(&client.token()));
            others.for_each(|client| client.tell(&[key], Reply::KeysEnded));
            // Exports under way no longer find its ticket.
            sleep.ticket.into_iter().for_each(|ticket| self.stop_blocking(ticket));
        }
        if let Some(spare) = spare {
            self.records.entry(spare).and_modify(|spare| spare.blocks = Some(serial));
            self.end_one(spare, Mappings::Close, news);
        }
        if !self.remove_if_done(serial) {
            self.ending.insert(serial);
        }
    }

    /// Returns the site's automatic registration, if that is all that is left and nothing needs it.
    fn take_off_site(&mut self, serial: u64) -> Option<u64> {
        let record = self.records.get(&serial)?;
        let (key, position) = (site_key(&record.allocation.layout), record.position);
        let site = self.sites.get_mut(&key)?;
        site.automatic.take_if(|automatic| automatic.key.credential.serial == serial);
        site.serials.swap_remove(position);
        if let Some(moved) = site.serials.get(position) {
            self.records.entry(*moved).and_modify(|moved| moved.position = position);
        }
        match site.serials[..] {
            [] => self.sites.remove(&key).and(None),
            [last] => site.automatic.as_ref()?.is_spare().then_some(last),
            _ => None,
        }
    }

    /// Notes that a client has let go of an ended registration.
    pub fn released(&mut self, client: &Client, serial: u64) {
        let token = client.token();
        if self.holdings.get_mut(&token).is_some_and(|holdings| holdings.owed.remove(&serial)) {
            self.records
                .entry(serial)
                .and_modify(|record| record.awaited.retain(|it| *it != token));
            self.forget_if_done(token);
            self.remove_if_done(serial);
        }
    }

    pub fn stop_blocking(&mut self, ticket: u64) {
        self.records.entry(ticket).and_modify(|record| record.blockers = 0);
        self.remove_if_done(ticket);
    }

    fn unblock(&mut self, serial: u64) {
        self.records.entry(serial).and_modify(|record| record.blockers -= 1);
        self.remove_if_done(serial);
    }

    /// If this is its last reference, the host's destructor runs on a library thread.
    pub fn drop_owner(&mut self, owner: Owner, device: usize) {
        let Some(owner) = Arc::into_inner(owner) else { return };
        self.owners_dropping += 1;
        Queue::Drop(device).run(move || {
            crate::os::thread::catch_panic(|| drop(owner));
            TABLE.lock().owners_dropping -= 1;
            CHANGED.notify_all();
        });
    }

    /// Says whether the record is gone.
    pub fn remove_if_done(&mut self, serial: u64) -> bool {
        let hashbrown::hash_map::Entry::Occupied(found) = self.records.entry(serial) else {
            return true;
        };
        if found.get().row.is_some() || !found.get().awaited.is_empty() || found.get().blockers > 0
        {
            return false;
        }
        let record = found.remove();
        crate::os::tables::shrink_if_sparse(&mut self.records);
        self.ending.remove(&serial);
        if record.announce {
            let key = KeyId { exporter: runtime::process().id, serial };
            events::emit(Event::RevokeDone { key });
        }
        record.owner.into_iter().for_each(|owner| self.drop_owner(owner, record.allocation.device));
        record.blocks.into_iter().for_each(|blocked| self.unblock(blocked));
        CHANGED.notify_all();
        true
    }
}

/// Runs `export` while the registration's revocation or suspension cannot complete, after which the
/// host may destroy what the driver is reading. Fails if it is too late for that.
pub fn while_registered<T>(serial: u64, export: impl FnOnce() -> T) -> Result<T, Refusal> {
    match TABLE.lock().records.get_mut(&serial) {
        None => return Err(Refusal::Revoked),
        Some(record) if record.suspension().is_some() => return Err(Refusal::Suspended),
        Some(record) => record.blockers += 1,
    }
    let exported = export();
    let mut table = TABLE.lock();
    let ticket = table.records.get(&serial).and_then(Record::suspension);
    ticket.into_iter().chain([serial]).for_each(|blocked| table.unblock(blocked));
    Ok(exported)
}

impl Teardown for Registrations {
    fn stop(&self) {
        // An exporter that exits has no need to ask: its peers see its links close.
        if !runtime::is_exiting() {
            let mut table = TABLE.lock();
            let serials: Vec<u64> = table.records.keys().copied().collect();
            table.end(serials, Mappings::Close);
        }
    }
}
