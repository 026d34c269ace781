//! Times `map` plus release on entries that are cached.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use cuda_ipc_cache::{Kind, Limits, RegionCache, RemoteKey};
use rustix::time::ClockId;
use testkit::timing::{self, Figure, cpu_nanos, nanos, row, table};
use testkit::{Key, PATIENCE, World, cache, is_real};

const SAMPLES: usize = 31;
const ORDER: usize = 1 << 16;

fn main() -> std::process::ExitCode {
    timing::bench(&[("regions", regions), ("limit", over_the_limit), ("disturbed", disturbed)])
}

/// Indices below `count`. With `skewed`, a tenth of the regions get about half of the hits.
fn random_order(count: usize, skewed: bool, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let power = if skewed { 3 } else { 1 };
    (0..ORDER.max(count)).map(|_| (random.f64().powi(power) * count as f64) as u32).collect()
}

#[inline(always)]
fn hit(cache: &RegionCache, key: &RemoteKey) {
    black_box(cache.map(black_box(key), 0).unwrap().ptr());
}

/// The CPU time of one `step`, as each of `threads` threads sees it.
fn on_threads(threads: usize, count: usize, skewed: bool, step: impl Fn(usize) + Sync) -> Figure {
    let together = Barrier::new(threads);
    let samples = |seed| {
        let order = random_order(count, skewed, seed);
        let sample = |_| {
            together.wait();
            let work = || order.iter().for_each(|&i| step(i as usize));
            cpu_nanos(ClockId::ThreadCPUTime, work) / order.len() as f64
        };
        Vec::from_iter((0..SAMPLES).map(sample))
    };
    std::thread::scope(|scope| {
        let running =
            Vec::from_iter((0..threads as u64).map(|seed| scope.spawn(move || samples(seed))));
        Figure::of(running.into_iter().flat_map(|thread| thread.join().unwrap()))
    })
}

/// What any cache must do: read the key, read the one line that it leads to, and count a lease. Each step
/// waits for the last, as a caller that goes on to use its mapping does.
fn two_reads(keys: &[Key], skewed: bool) -> Figure {
    #[derive(Clone)]
    #[repr(align(64))]
    struct Line(u64);
    let (lines, leases) = (vec![Line(1); keys.len()], AtomicU64::new(0));
    on_threads(1, keys.len(), skewed, |i| {
        let i = i + (leases.load(Ordering::Relaxed) >> 60) as usize;
        let at = (black_box(&keys[i]).len() >> 60) + i;
        leases.fetch_add(lines[at].0, Ordering::SeqCst);
    })
}

fn regions() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let all = format!("{cores} threads");
    table(&[
        "map + release, random order",
        "1 thread",
        &all,
        "from bytes",
        &format!("bytes, {all}"),
        "two reads",
    ]);
    let sizes = [(1, false), (64, false), (4096, false), (160_000, false), (160_000, true)];
    // A hit makes no driver call, so a GPU would spend its time on contexts and opens.
    for &(count, skewed) in if is_real() { &sizes[..2] } else { &sizes } {
        let world = World::new();
        let exporter = world.spawn("exporter");
        let importer = world.process("importer").set("MAX_REGIONS", "inf").spawn();
        let keys = exporter.register_many(Kind::Legacy, count).0;
        let [a, b, c, d, e] = importer.run((keys, skewed, cores), |(keys, skewed, cores)| {
            let cache = cache();
            cache.prefetch(keys.iter().map(|key| &key.0), 0).unwrap();
            let bytes: Vec<u8> = keys.iter().flat_map(|key| key.to_bytes()).collect();
            let parsed = |i: usize| hit(cache, &keys[i]);
            let unparsed = |i: usize| {
                hit(
                    cache,
                    &RemoteKey::from_bytes(&bytes[i * RemoteKey::LEN..][..RemoteKey::LEN]).unwrap(),
                );
            };
            let figures = [
                on_threads(1, keys.len(), skewed, parsed),
                on_threads(cores, keys.len(), skewed, parsed),
                on_threads(1, keys.len(), skewed, unparsed),
                on_threads(cores, keys.len(), skewed, unparsed),
                two_reads(&keys, skewed),
            ];
            assert_eq!(cache.stats().unwrap().total.misses, keys.len() as u64);
            figures
        });
        row(
            &format!("{count} regions{}", if skewed { ", skewed" } else { "" }),
            &[&a, &b, &c, &d, &e],
        );
    }
}

fn over_the_limit() {
    table(&["1,075 regions in a cache of 1,024", "a map", "misses"]);
    let world = World::new();
    let (exporter, importer) = world.pair();
    let keys = exporter.register_many(Kind::Legacy, 1075).0;
    let samples = if is_real() { 3 } else { SAMPLES };
    for (name, shape) in [("in a loop", 0u8), ("random order", 1), ("skewed", 2)] {
        let (figure, misses) =
            importer.run((keys.clone(), shape, samples), |(keys, shape, samples)| {
                let cache =
                    RegionCache::with_limits(Limits { max_regions: 1024, ..Limits::default() })
                        .unwrap();
                let mut order = match shape {
                    0 => Vec::from_iter(0..keys.len() as u32),
                    _ => random_order(keys.len(), shape == 2, 7),
                }
                .into_iter()
                .cycle();
                cache.prefetch(keys.iter().map(|key| &key.0), 0).unwrap();
                let figure = Figure::measure(samples, 1000, || {
                    order.by_ref().take(1000).for_each(|i| hit(&cache, &keys[i as usize]));
                });
                let total = cache.stats().unwrap().total;
                let misses = (total.misses - keys.len() as u64) as f64;
                (figure, misses / (misses + total.hits as f64))
            });
        row(name, &[&figure, &format!("{:.1}%", 100.0 * misses)]);
    }
}

/// Hits on 64 regions while another thread maps keys that their exporter keeps revoking.
fn disturbed() {
    table(&["under constant misses and revocations", "a hit", "one revocation"]);
    let world = World::new();
    let (exporter, importer) = world.pair();
    let steady = exporter.register_many(Kind::Legacy, 64).0;
    let done = importer.run((), |()| testkit::hold(Arc::new(AtomicBool::new(false))));
    let hitting = importer.start((steady, done), |(keys, done): (Vec<Key>, _)| {
        let (order, done) = (random_order(keys.len(), false, 1), done.get());
        let mut samples = Vec::new();
        while samples.is_empty() || !done.load(Ordering::Relaxed) {
            samples.push(
                nanos(|| order.iter().for_each(|&i| hit(cache(), &keys[i as usize])))
                    / ORDER as f64,
            );
            // Leaves a core for the others on a small machine.
            std::thread::sleep(Duration::from_micros(100));
        }
        Figure::of(samples)
    });
    let revocations = Figure::of((0..500).map(|_| {
        let shared = exporter.share(Kind::Legacy, 4096);
        importer.run(shared.key.clone(), |key| hit(cache(), &key));
        exporter.run(shared, |shared| {
            let time = nanos(|| shared.registration.take().revoke(PATIENCE).unwrap());
            shared.memory.free();
            time
        })
    }));
    importer.run(done, |done| done.get().store(true, Ordering::Relaxed));
    row("64 regions", &[&hitting.wait(), &revocations]);
}
