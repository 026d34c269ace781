//! What a cache reports, by peer and kind.

use std::time::Duration;

use cuda_ipc_cache::{Kind, PeerId};
use testkit::{MIB, Memory, Process, Shared, Test, World, cache, eventually, tests};

use super::steps::{Figures, LEN, Steps};

const PAGE: u64 = 2 * MIB as u64;

pub fn tests() -> Vec<Test> {
    tests![each_peer_and_kind_has_its_own_figures, the_time_spent_opening_is_that_of_the_opens]
}

fn row(importer: &Process, exporter: PeerId, kind: Kind) -> Figures {
    importer.run((exporter, kind), |wanted| {
        let mut rows = cache().stats().unwrap().peers.into_iter();
        rows.find(|row| (row.exporter, row.kind) == wanted).expect("a row").counts.into()
    })
}

fn each_peer_and_kind_has_its_own_figures() {
    let world = World::new();
    let [first, second, importer] = ["first", "second", "importer"].map(|name| world.spawn(name));
    let share = |exporter: &Process, kind, pages| {
        exporter.run((kind, pages * PAGE), |(kind, len)| {
            Shared::new(Memory::new(kind, 0, len as usize), LEN)
        })
    };
    let (leased, idle) = (share(&first, Kind::Legacy, 1), share(&first, Kind::Legacy, 2));
    let (revoked, orphaned) = (share(&first, Kind::VmmFd, 1), share(&second, Kind::Legacy, 4));
    let (a, b) = (leased.key.exporter(), orphaned.key.exporter());
    let rows = || {
        [(a, Kind::Legacy), (a, Kind::VmmFd), (b, Kind::Legacy)]
            .map(|(exporter, kind)| row(&importer, exporter, kind))
    };

    importer.lease(&leased);
    importer.read_all(&[idle.clone(), idle.clone(), idle, revoked.clone(), orphaned]);
    let one = Figures { regions: 1, misses: 1, opens: 1, ..Figures::default() };
    let two = Figures { regions: 2, misses: 2, opens: 2, hits: 2, ..one };
    let two = Figures { bytes: 3 * PAGE, leased_regions: 1, leased_bytes: PAGE, ..two };
    assert_eq!(rows(), [two, Figures { bytes: PAGE, ..one }, Figures { bytes: 4 * PAGE, ..one }]);
    let total = Figures { regions: 4, bytes: 8 * PAGE, misses: 4, opens: 4, ..two };
    assert_eq!(importer.figures(), total);
    assert_eq!(importer.run((), |()| cache().stats().unwrap().peers.len()), 3);

    first.revoke_and_free(&revoked);
    // A map that fails is a miss with no open.
    importer.fails_to_map(&revoked.key);
    second.kill();
    eventually("both are closed", || importer.figures().regions == 2);
    importer.run((), |()| _ = cache().trim().unwrap());
    let gone = Figures { regions: 0, revocations: 1, ..one };
    let trimmed = Figures { regions: 1, bytes: PAGE, evictions: 1, ..two };
    assert_eq!(rows(), [trimmed, Figures { misses: 2, ..gone }, gone]);
}

fn the_time_spent_opening_is_that_of_the_opens() {
    const DELAY: Duration = Duration::from_millis(30);
    let world = World::new();
    let (exporter, importer) = world.pair();
    let all = exporter.share_many(Kind::Legacy, 2);
    importer.controls().delay("cuIpcOpenMemHandle_v2", DELAY);
    let open_time = || importer.run((), |()| cache().stats().unwrap().total.open_time.as_nanos());

    importer.read_all(&all);
    let after_misses = open_time();
    importer.read_all(&all);

    assert!(after_misses >= 2 * DELAY.as_nanos());
    assert_eq!(open_time(), after_misses);
}
