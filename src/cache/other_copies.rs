//! Translates between the store and the other copies of the library in this process.

use super::closing;
use super::store::{DriverIdentity, ImportId, Obstacle};
use super::upkeep::{self, STORE};
use crate::copies::{self, Importer, OpenId, Wanted};
use crate::{PeerId, peer};

/// What all copies know an import by. Keys from several copies in the `owner` process give one name.
pub fn open_id(id: &ImportId, owner: PeerId) -> OpenId {
    OpenId { owner: owner.0, allocation: id.allocation, scope: id.scope }
}

/// Has the other copies start to close what is in the way of an import.
pub fn ask(id: &ImportId, identity: &DriverIdentity) -> Obstacle {
    let DriverIdentity { owner, base, len, birth, pid, handle } = *identity;
    let (id, exporter) = (open_id(id, owner), id.exporter.0);
    let wanted = Wanted { id, exporter, base, len, birth, pid: pid.into(), handle };
    match copies::others().map(|copy| copy.make_way(&wanted)).max() {
        None | Some(0) => Obstacle::None,
        Some(1) => Obstacle::Changing,
        Some(2) => Obstacle::Leased,
        Some(_) => Obstacle::Newer,
    }
}

/// From now on, this copy's store answers the others.
pub fn answer() {
    let make_room = |count| closing::make_room(count).unwrap_or(false);
    copies::answer_with(Importer { make_way, make_room });
}

fn make_way(wanted: &Wanted) -> u32 {
    let Wanted { id: OpenId { owner, allocation, scope }, exporter, base, len, birth, pid, handle } =
        *wanted;
    let id = ImportId { exporter: PeerId(exporter), allocation, scope };
    let identity =
        DriverIdentity { owner: PeerId(owner), base, len, birth, pid: pid as u32, handle };
    // A dead exporter's mappings may stand in the way of its successor's.
    peer::notice_deaths();
    let mut revoked = Vec::new();
    let obstacle = STORE.make_way(&id, &identity, &mut revoked);
    upkeep::announce_revoked(revoked);
    obstacle as u32
}
