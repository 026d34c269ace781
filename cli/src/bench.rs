//! `bench`: hits, first maps and transfers, on this machine.

use std::time::Duration;

use cuda_ipc_cache::{
    Block, Config, CopyMethod, Kind, Op, Post, RegionCache, RemoteKey, SharedBuffer, Transfer,
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::driver::Driver;
use crate::exporter::Exporter;
use crate::failure::{Class, Failure, Result};
use crate::link::{Link, PATIENCE, pattern};
use crate::output::{Page, Report, count, rate, size, time};
use crate::{args, measure, trial};

const REGIONS: usize = 64;
/// How many blocks, and of how many bytes.
const SHAPES: [(usize, usize); 4] = [(1, 16 << 20), (64, 256 << 10), (1024, 4096), (100_000, 256)];
/// Each side's buffer, over which the blocks are scattered.
const SPAN: usize = 32 << 20;

#[derive(Serialize)]
pub struct Bench {
    driver: Driver,
    optimised_build: bool,
    hits: Vec<Hit>,
    first_maps: Vec<FirstMap>,
    transfers: Vec<Moved>,
}

#[derive(Serialize)]
struct Hit {
    regions: usize,
    threads: usize,
    ns: f64,
}

#[derive(Serialize)]
struct FirstMap {
    kind: &'static str,
    /// None if the machine does not offer the kind.
    ns: Option<f64>,
}

#[derive(Serialize)]
struct Moved {
    blocks: usize,
    block_bytes: usize,
    method: &'static str,
    ns: f64,
    bytes_per_second: f64,
}

struct Run<'a> {
    link: &'a mut Link,
    cache: &'static RegionCache,
    device: usize,
    time: Duration,
    /// Draws nothing unless standard error is a terminal.
    progress: ProgressBar,
}

pub fn run(mut config: Config, options: &args::Bench) -> Result<Bench> {
    // Under tighter limits, what is timed as a hit would be a miss.
    config.limits = Default::default();
    let driver = Driver::choose(config, options.gpus)?;
    let mut exporter = Exporter::start(&driver, options.gpus)?;
    let device = options.gpus.device;
    trial::warm_up(device)?;

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut hits = vec![(1, 1), (REGIONS, 1)];
    hits.extend((cores > 1).then_some((1, cores)));
    let methods: &[_] =
        if options.kernel { &[CopyMethod::Batch, CopyMethod::Kernel] } else { &[CopyMethod::Auto] };
    let steps = hits.len() + Kind::ALL.len() + SHAPES.len() * methods.len();
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("a valid template");
    let progress =
        ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let (link, cache) = (&mut exporter.link, RegionCache::global()?);
    let mut run = Run { link, cache, device, time: options.time, progress };
    let bench = Bench {
        hits: run.hits(&hits)?,
        first_maps: Kind::ALL.into_iter().map(|kind| run.first_map(kind)).collect::<Result<_>>()?,
        transfers: run.transfers(methods)?,
        optimised_build: !cfg!(debug_assertions),
        driver,
    };
    drop(run);
    exporter.finish().map(|()| bench)
}

impl Run<'_> {
    fn hits(&mut self, cases: &[(usize, usize)]) -> Result<Vec<Hit>> {
        self.progress.set_message("hits");
        let keys = self.link.share(Kind::Legacy, REGIONS, 4096, 0)?;
        let (device, time) = (self.device, self.time);
        self.cache.prefetch(&keys, device)?;
        let mut hits = Vec::new();
        for &(regions, threads) in cases {
            let keys = &keys[..regions];
            let total = std::thread::scope(|scope| {
                let start = |_| scope.spawn(|| measure::hit(keys, device, time));
                let running: Vec<_> = (0..threads).map(start).collect();
                running
                    .into_iter()
                    .map(|thread| thread.join().expect("no panic"))
                    .sum::<Result<f64>>()
            })?;
            hits.push(Hit { regions, threads, ns: total / threads as f64 });
            self.progress.inc(1);
        }
        self.link.take_back().map(|()| hits)
    }

    fn first_map(&mut self, kind: Kind) -> Result<FirstMap> {
        self.progress.set_message(format!("first maps of {kind} memory"));
        let ns = measure::median(self.time, || {
            let keys = self.link.share(kind, 1, trial::LEN, 0)?;
            let (_, ns) = measure::once(|| self.cache.map(&keys[0], self.device))?;
            self.link.take_back().map(|()| ns)
        });
        self.progress.inc(1);
        Ok(FirstMap { kind: kind.name(), ns: trial::if_offered(kind, ns)?.ok() })
    }

    fn transfers(&mut self, methods: &[CopyMethod]) -> Result<Vec<Moved>> {
        let keys = self.link.share(Kind::Legacy, 1, SPAN, 0)?;
        let (ours, theirs) = (SharedBuffer::new(self.device, SPAN)?, pattern(0, SPAN));
        let mut moved = Vec::new();
        for shape in SHAPES {
            for &method in methods {
                moved.push(self.transfer(&keys, &ours, &theirs, shape, method)?);
                self.progress.inc(1);
            }
        }
        self.link.take_back().map(|()| moved)
    }

    /// Gathers blocks from random places in the exporter's buffer, and checks them.
    fn transfer(
        &self,
        keys: &[RemoteKey],
        ours: &SharedBuffer,
        theirs: &[u8],
        (blocks, len): (usize, usize),
        method: CopyMethod,
    ) -> Result<Moved> {
        self.progress.set_message(format!("transfers of {}", count(blocks, "block")));
        let mut found = vec![0; blocks * len];
        ours.write(0, &found)?;
        let mut offsets: Vec<_> = (0..SPAN).step_by(len).collect();
        fastrand::shuffle(&mut offsets);
        let list = offsets[..blocks].iter().enumerate().map(|(i, &offset)| Block {
            local_ptr: ours.ptr() + (i * len) as u64,
            remote_offset: offset as u64,
            len: len as u64,
            key_index: 0,
        });
        // SAFETY: `ours` outlives each wait, and the process exits if one fails.
        let mut transfer =
            unsafe { Transfer::prepare(self.cache, Op::Read, self.device, keys, list) }?;
        let used = transfer.set_method(method)?;
        if method == CopyMethod::Kernel && used != method {
            return Err(Failure::new(
                Class::Other,
                "this driver does not load the kernel; leave out --kernel",
            ));
        }
        let copy = || transfer.post(Post::now()).and_then(|()| transfer.wait(PATIENCE));
        let ns = measure::median(self.time, || Ok(measure::once(copy)?.1))?;

        ours.read(0, &mut found)?;
        let right =
            found.chunks(len).zip(offsets).all(|(block, at)| *block == theirs[at..at + len]);
        trial::check(right, "a transfer's blocks differ from their sources")?;
        let method = if used == CopyMethod::Kernel { "kernel" } else { "batch" };
        let bytes_per_second = found.len() as f64 / ns * 1e9;
        Ok(Moved { blocks, block_bytes: len, method, ns, bytes_per_second })
    }
}

impl Report for Bench {
    fn text(&self) -> Page {
        let mut page = Page::default();
        page.line(format_args!("Driver: {}", self.driver));
        page.heading("Hits: map and release a cached key");
        for &Hit { regions, threads, ns } in &self.hits {
            page.row(&[&"", &count(regions, "region"), &count(threads, "thread"), &time(ns)]);
        }
        page.heading(format_args!(
            "First maps: ask the exporter and open {}",
            size(trial::LEN as u64)
        ));
        for FirstMap { kind, ns } in &self.first_maps {
            page.row(&[&"", kind, &ns.map_or("not offered here; `doctor` says why".into(), time)]);
        }
        page.heading("Transfers: post a prepared read of scattered blocks, and wait for it");
        for moved in &self.transfers {
            let shape = format!("{} x {}", moved.blocks, size(moved.block_bytes as u64));
            page.row(&[&"", &shape, &moved.method, &time(moved.ns), &rate(moved.bytes_per_second)]);
        }
        page.heading("Each figure is a median.");
        if self.driver.simulated {
            page.line("A hit makes no driver call. The rest are the simulator's, and say nothing of a GPU.");
        }
        if !self.optimised_build {
            page.line("This is a debug build, many times slower than one made with --release.");
        }
        page
    }
}
