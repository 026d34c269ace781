//! `demo`: the library's main job, between two processes.

use cuda_ipc_cache::{Config, Kind, Layer, Op, Pages, Post, RegionCache, SharedBuffer, Transfer};
use serde::Serialize;

use crate::args::Gpus;
use crate::driver::Driver;
use crate::exporter::Exporter;
use crate::failure::Result;
use crate::link::{Link, PATIENCE, pattern};
use crate::output::{Page, Report, size, time};
use crate::{measure, trial};

const LAYERS: usize = 8;
const PAGES: usize = 128;
const PAGE_LEN: usize = 16 << 10;
const LAYER_LEN: usize = PAGES * PAGE_LEN;
const PAGES_MOVED: usize = 48;

#[derive(Serialize)]
pub struct Demo {
    driver: Driver,
    exporter: Party,
    importer: Party,
    kinds: Vec<Shared>,
    kv_cache: KvCache,
}

#[derive(Serialize)]
struct Party {
    pid: u32,
    device: usize,
}

#[derive(Serialize)]
struct Shared {
    kind: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Checked { bytes: usize, first_map_ns: f64, cached_map_ns: f64 },
    Unavailable { unavailable: String },
}

#[derive(Serialize)]
struct KvCache {
    layers: usize,
    blocks: usize,
    bytes: usize,
    transfer_ns: f64,
}

pub fn run(config: Config, gpus: Gpus) -> Result<Demo> {
    let (driver, device) = (Driver::choose(config, gpus)?, gpus.device);
    let mut exporter = Exporter::start(&driver, gpus)?;
    trial::warm_up(device)?;
    let mut share = |kind: Kind| {
        let outcome = match trial::if_offered(kind, trial::share(&mut exporter.link, kind, device))?
        {
            Ok(times) => Outcome::Checked {
                bytes: trial::LEN,
                first_map_ns: times.first_map,
                cached_map_ns: times.cached_map,
            },
            Err(unavailable) => Outcome::Unavailable { unavailable },
        };
        Ok(Shared { kind: kind.name(), outcome })
    };
    let demo = Demo {
        kinds: Kind::ALL.into_iter().map(&mut share).collect::<Result<_>>()?,
        kv_cache: move_kv_cache(&mut exporter.link, device)?,
        exporter: Party { pid: exporter.pid(), device: exporter.device },
        importer: Party { pid: std::process::id(), device },
        driver,
    };
    exporter.finish().map(|()| demo)
}

/// Reads one request's pages, scattered on both sides, from each layer of the exporter's cache.
fn move_kv_cache(link: &mut Link, device: usize) -> Result<KvCache> {
    let keys = link.share(Kind::Legacy, LAYERS, LAYER_LEN, 0)?;
    let ours = SharedBuffer::new(device, LAYERS * LAYER_LEN)?;
    let mut expected = vec![0; ours.len()];
    ours.write(0, &expected)?;

    let layer = |i| Layer { ptr: ours.ptr() + (i * LAYER_LEN) as u64, len: LAYER_LEN as u64 };
    let layers: Vec<_> = (0..LAYERS).map(layer).collect();
    let [local, remote] = [(); 2].map(|()| {
        let mut pages = Vec::from_iter(0..PAGES);
        fastrand::shuffle(&mut pages);
        pages[..PAGES_MOVED].to_vec()
    });
    let pages =
        Pages { page_len: PAGE_LEN as u64, layers: &layers, local: &local, remote: &remote };
    let cache = RegionCache::global()?;
    // SAFETY: `ours` outlives the wait, and the process exits if that fails.
    let transfer = unsafe { Transfer::prepare(cache, Op::Read, device, &keys, pages.blocks()?) }?;
    let ((), transfer_ns) =
        measure::once(|| transfer.post(Post::now()).and_then(|()| transfer.wait(PATIENCE)))?;

    for (seed, layer) in (0..).zip(expected.chunks_mut(LAYER_LEN)) {
        let theirs = pattern(seed, LAYER_LEN);
        for (to, from) in local.iter().zip(&remote) {
            layer[to * PAGE_LEN..][..PAGE_LEN]
                .copy_from_slice(&theirs[from * PAGE_LEN..][..PAGE_LEN]);
        }
    }
    let mut found = vec![0; ours.len()];
    ours.read(0, &mut found)?;
    trial::check(found == expected, "the KV cache's pages are not where they belong")?;
    link.take_back()?;
    let blocks = LAYERS * PAGES_MOVED;
    Ok(KvCache { layers: LAYERS, blocks, bytes: blocks * PAGE_LEN, transfer_ns })
}

impl Report for Demo {
    fn text(&self) -> Page {
        let mut page = Page::default();
        page.row(&[&"Driver:", &self.driver]);
        for (role, Party { pid, device }) in
            [("Exporter:", &self.exporter), ("Importer:", &self.importer)]
        {
            page.row(&[&role, &format_args!("pid {pid}, GPU {device}")]);
        }
        page.heading(format_args!("Sharing {} of each kind of memory", size(trial::LEN as u64)));
        page.row(&[&"", &"kind", &"first map", &"cached map", &"bytes"]);
        for Shared { kind, outcome } in &self.kinds {
            match outcome {
                Outcome::Checked { first_map_ns, cached_map_ns, .. } => {
                    let (first, cached) = (time(*first_map_ns), time(*cached_map_ns));
                    page.row(&[&"", kind, &first, &cached, &"checked both ways"]);
                }
                Outcome::Unavailable { .. } => {
                    page.row(&[&"", kind, &"-", &"-", &"not offered here; `doctor` says why"]);
                }
            }
        }
        let KvCache { layers, blocks, bytes, transfer_ns } = self.kv_cache;
        page.heading("Moving a paged KV cache");
        page.line(format_args!(
            "  {blocks} scattered pages over {layers} layers, {} in one transfer: {}, bytes checked",
            size(bytes as u64),
            time(transfer_ns),
        ));
        page.heading("The exporter took its memory back after each step.");
        if self.driver.simulated {
            page.line(
                "Times for first maps and transfers are the simulator's, and say nothing of a GPU.",
            );
        }
        page
    }
}
