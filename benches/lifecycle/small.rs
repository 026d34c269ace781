//! Calls that involve no peer.

use std::hint::black_box;
use std::time::Duration;

use cuda_ipc_cache::{Events, IpcEvent, RemoteKey, SharedBuffer, key_for, register, watchdog};
use testkit::timing::{Figure, for_each_kind, nanos, row, table};
use testkit::{InContext, MIB, Memory, World, cache, hold};

fn each<T>(count: usize, mut call: impl FnMut() -> T) -> Figure {
    Figure::measure(21, count, || (0..count).for_each(|_| drop(black_box(call()))))
}

pub fn calls() {
    let world = World::new();
    let process = world.spawn("exporter");
    table(&["", "register, drop", "of 500 in turn", "key_for, warm", "SharedBuffer"]);
    for_each_kind(|kind| {
        let [a, b, c, d] = process.run(kind, |kind| {
            let _context = InContext::of(0);
            let [first, second] = [(); 2].map(|()| Memory::new(kind, 0, MIB).ptr);
            // More than the library remembers.
            let many = Vec::from_iter((0..500).map(|_| Memory::new(kind, 0, MIB).ptr));
            let mut many = many.into_iter().cycle();
            // SAFETY: the memory is never freed.
            let pack = |ptr| unsafe { register(ptr, MIB) }.unwrap().key().to_bytes();
            [
                each(500, || pack(first)),
                each(500, || pack(many.next().unwrap())),
                // SAFETY: as above.
                each(500, || unsafe { key_for(second, 4096) }.unwrap()),
                each(10, || SharedBuffer::with_kind(kind, 0, MIB).unwrap()),
            ]
        });
        row(kind.name(), &[&a, &b, &c, &d]);
    });
    table(&["", "a call"]);
    let figures = process.run((), |()| {
        let buffer = SharedBuffer::new(0, MIB).unwrap();
        let (key, progress) = (buffer.key(), watchdog::Progress::new("benchmark").unwrap());
        let (bytes, events) = (key.to_bytes(), Events::global().unwrap());
        cache().map(key, 0).unwrap();
        let figures = [
            ("RemoteKey::to_bytes", each(5000, || black_box(key).to_bytes())),
            ("RemoteKey::from_bytes", each(5000, || RemoteKey::from_bytes(black_box(&bytes)))),
            ("RemoteKey::slice", each(5000, || black_box(key).slice(8, 8))),
            ("RegionCache::try_map, cached", each(5000, || cache().try_map(key, 0))),
            ("Events::next, empty", each(5000, || events.next(Duration::ZERO))),
            ("Progress::checkpoint", each(5000, || progress.checkpoint())),
            ("IpcEvent::new", each(20, || IpcEvent::new(0).unwrap())),
            ("SharedBuffer::read, 64 bytes", each(20, || buffer.read(0, &mut [0; 64]).unwrap())),
        ];
        Vec::from(figures.map(|(name, figure)| (name.to_string(), figure)))
    });
    figures.iter().for_each(|(name, figure)| row(name, &[figure]));
}

/// A weight transfer: 20,000 tensors out of 100 segments, sent again at each step.
pub fn key_for_step() {
    const SEGMENTS: usize = 100;
    const TENSORS: usize = 200;
    table(&["a warm step of 20,000 tensors", "key_for, bytes", "parse, map", "together"]);
    for_each_kind(|kind| {
        let world = World::new();
        let (exporter, importer) = world.pair();
        let segments = exporter.run(kind, |kind| {
            hold(Vec::from_iter((0..SEGMENTS).map(|_| Memory::new(kind, 0, 2 * MIB).ptr)))
        });
        let step = |_| {
            let (sending, bytes) = exporter.run(segments, |segments| {
                let _context = InContext::of(0);
                let (segments, mut bytes) =
                    (segments.get(), vec![1; SEGMENTS * TENSORS * RemoteKey::LEN]);
                let time = nanos(|| {
                    for (i, into) in bytes.chunks_mut(RemoteKey::LEN).enumerate() {
                        let ptr = segments[i % SEGMENTS] + (i / SEGMENTS * 8192) as u64;
                        // SAFETY: the segments are never freed.
                        unsafe { key_for(ptr, 8192) }.unwrap().write_to(into).unwrap();
                    }
                });
                (time, bytes)
            });
            let mapping = importer.run(bytes, |bytes| {
                let map =
                    |bytes| cache().map(&RemoteKey::from_bytes(bytes).unwrap(), 0).unwrap().ptr();
                nanos(|| bytes.chunks(RemoteKey::LEN).for_each(|bytes| _ = black_box(map(bytes))))
            });
            [sending, mapping, sending + mapping]
        };
        let steps = Vec::from_iter((0..12).map(step));
        let [a, b, c] = [0, 1, 2].map(|i| Figure::of(steps[1..].iter().map(|times| times[i])));
        row(kind.name(), &[&a, &b, &c]);
    });
}
