//! The exit hook's time to close idle mappings, beside the driver's time for the same closes.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use cuda_ipc_cache::Kind;
use testkit::cuda::Opaque;
use testkit::timing::{Figure, nanos, row, table};
use testkit::{InContext, Key, Process, RawHandles, World, cache, cu, is_real};

const MAPPINGS: usize = 16_384;
const CLOSE: &str = "cuIpcCloseMemHandle";

pub fn idle_mappings() {
    table(&["closing each of 16,384 legacy mappings", "at exit", "bare driver", "added"]);
    let world = World::new();
    let exporter = world.spawn("exporter");
    let keys = exporter.register_many(Kind::Legacy, MAPPINGS).0;
    let handles = exporter.run(keys.clone(), |keys| {
        let _context = InContext::of(0);
        let export = |key: &Key| RawHandles::of(Kind::Legacy, key.remote_address()).pointer;
        Vec::from_iter(keys.iter().map(export))
    });
    for delay in if is_real() { vec![0] } else { vec![0, 20] } {
        let importer = |name: String| {
            let settings = world.process(&name).set("MAX_REGIONS", "inf");
            let process = settings.set("EXIT_TIMEOUT", "10m").spawn();
            if delay > 0 {
                process.controls().delay(CLOSE, Duration::from_micros(delay));
            }
            process
        };
        let (ours, bare): (Vec<_>, Vec<_>) = (0..if is_real() { 1 } else { 5 })
            .map(|round| {
                let ours = at_exit(importer(format!("library {delay} {round}")), keys.clone());
                (ours, importer(format!("bare {delay} {round}")).run(handles.clone(), bare))
            })
            .map(|(ours, bare)| (ours / MAPPINGS as f64, bare / MAPPINGS as f64))
            .unzip();
        let (ours, bare) = (Figure::of(ours), Figure::of(bare));
        let added = format!("{:.0}%", 100.0 * (ours.median / bare.median - 1.0));
        let name =
            if delay > 0 { &format!("each close sleeps for {delay} us") } else { "as it is" };
        row(name, &[&ours, &bare, &added]);
    }
}

/// Exit handlers run last first, so the library's hook runs between these two.
fn at_exit(importer: Process, keys: Vec<Key>) -> f64 {
    static START: OnceLock<Instant> = OnceLock::new();
    extern "C" fn before() {
        START.get_or_init(Instant::now);
    }
    extern "C" fn after() {
        eprint!("{}", START.get().unwrap().elapsed().as_nanos());
    }
    importer.run(keys, |keys| {
        // The host's own reference, so that the hook does not destroy the context.
        std::mem::forget(InContext::of(0));
        assert!(!cuda_ipc_cache::is_initialized());
        // SAFETY: both handlers are plain functions.
        unsafe { libc::atexit(after) };
        cache().prefetch(keys.iter().map(|key| &key.0), 0).unwrap();
        // SAFETY: as above.
        unsafe { libc::atexit(before) };
    });
    importer.return_from_main(0).stderr.parse().unwrap()
}

fn bare(handles: Vec<[u8; 64]>) -> f64 {
    let _context = InContext::of(0);
    let ptrs = Vec::from_iter(handles.into_iter().map(|handle| {
        let mut ptr = 0u64;
        cu!(cuIpcOpenMemHandle_v2(&mut ptr, Opaque(zerocopy::transmute!(handle)), 1u32));
        ptr
    }));
    nanos(|| ptrs.iter().for_each(|ptr| cu!(cuIpcCloseMemHandle(*ptr))))
}
