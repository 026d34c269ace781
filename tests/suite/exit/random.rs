//! Exits at random moments under load. `CIC_TEST_EXITS` sets how many, and `CIC_TEST_SEED` the seed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cuda_ipc_cache::{
    ErrorKind, Kind, Mailbox, Notifier, Op, PeerAddress, Post, RegionCache, RemoteKey, Result,
    SharedBuffer, Stream, shutdown,
};
use fastrand::Rng;
use testkit::{Held, Key, PATIENCE, Test, cache, tests};

use super::stage::{METHODS, Stage, prepare};

pub fn tests() -> Vec<Test> {
    tests![exits_at_random_moments_are_silent]
}

const LEN: usize = 4096;

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.trim().replace([',', '_'], "").parse();
    std::env::var(name).map_or(Ok(default), parse).unwrap_or_else(|_| panic!("{name} is no number"))
}

fn exits_at_random_moments_are_silent() {
    // Each exit needs a new context.
    let exits = if testkit::is_real() { 8 } else { 30 };
    let (exits, first_seed) = (setting("CIC_TEST_EXITS", exits), setting("CIC_TEST_SEED", 1));
    let stage = Stage::new();
    let keys = Vec::from_iter(stage.idle.iter().chain(&stage.leased).map(|s| s.key.clone()));
    stage.partner.start(stage.mailbox, exchange_keys);
    for seed in first_seed..first_seed + exits {
        let mut rng = Rng::with_seed(seed);
        let regions = ["0", "3", "inf"][rng.usize(..3)];
        // With no timeout, a stuck teardown shows as a hang.
        let subject = stage.process(&format!("seed {seed}")).set("EXIT_TIMEOUT", "inf");
        let subject = subject.set("MAX_REGIONS", regions).spawn();
        subject.run((seed, keys.clone(), stage.address.clone()), start_load);
        let (steps, status) = (rng.u64(..300), rng.u8(..100));
        let ending = match rng.u8(..3) {
            0 => {
                subject.start_on_main(steps, await_steps);
                subject.return_from_main(status)
            }
            way => {
                subject.start::<_, ()>((steps, way == 1, status), |(steps, graceful, status)| {
                    await_steps(steps);
                    graceful.then(|| shutdown().unwrap());
                    std::process::exit(status.into())
                });
                subject.wait()
            }
        };
        let check = std::panic::catch_unwind(|| ending.assert_silent(status.into()));
        assert!(check.is_ok(), "with CIC_TEST_SEED={seed}");
    }
    stage.partner.run(stage.address.clone(), |address| {
        let notifier = testkit::connect(&address);
        notifier.send(STOP, PATIENCE).unwrap();
        testkit::eventually("the partner has stopped", || STEPS.load(Relaxed) == 1);
    });
    stage.finish();
}

static STEPS: AtomicU64 = AtomicU64::new(0);
const STOP: &[u8] = b"stop";

fn await_steps(steps: u64) {
    let start = Instant::now();
    while STEPS.load(Relaxed) < steps {
        assert!(start.elapsed() < PATIENCE, "the load has stopped");
        std::thread::sleep(Duration::from_micros(50));
    }
}

#[track_caller]
fn allow(result: Result<()>, kinds: &[ErrorKind]) {
    if let Err(error) = result {
        assert!(kinds.contains(&error.kind()), "{error}");
    }
}

/// The partner maps each key that it is sent, answers with one of its own, and soon revokes that.
fn exchange_keys(mailbox: Held<Mailbox>) {
    let mut _offered = None;
    loop {
        let note = mailbox.get().receive(Duration::MAX).unwrap().unwrap().bytes;
        if note == STOP {
            drop(_offered);
            return STEPS.store(1, Relaxed);
        }
        let Some((address, key)) = note.split_at_checked(PeerAddress::LEN) else { continue };
        let mut answer = || {
            let key = RemoteKey::from_bytes(key)?;
            cache().map(&key, 0)?;
            let offer = _offered.insert(SharedBuffer::with_kind(key.kind(), 0, LEN)?);
            let notifier = Notifier::connect(&PeerAddress::from_bytes(address)?)?;
            notifier.send(&offer.key().to_bytes(), Duration::ZERO)
        };
        allow(answer(), &[ErrorKind::Revoked, ErrorKind::PeerGone]);
    }
}

struct Load {
    keys: Vec<Key>,
    local: Arc<SharedBuffer>,
    mailbox: Mailbox,
    notifier: Notifier,
}

/// Starts threads that use the library without end, through its shutdown and the driver's.
fn start_load((seed, keys, address): (u64, Vec<Key>, Vec<u8>)) {
    let load = Arc::new(Load {
        keys,
        local: Arc::new(SharedBuffer::new(0, LEN).unwrap()),
        mailbox: Mailbox::new().unwrap(),
        notifier: testkit::connect(&address),
    });
    for thread in 0..4 {
        let (load, mut rng) = (load.clone(), Rng::with_seed(seed << 8 | thread));
        std::thread::spawn(move || {
            let mut offered = None;
            loop {
                let result = load.step(&mut rng, &mut offered);
                allow(result, &[ErrorKind::ShutDown, ErrorKind::Revoked]);
                STEPS.fetch_add(1, Relaxed);
                std::thread::yield_now();
            }
        });
    }
}

impl Load {
    fn step(&self, rng: &mut Rng, offered: &mut Option<SharedBuffer>) -> Result<()> {
        let (cache, key) = (RegionCache::global()?, &self.keys[rng.usize(..self.keys.len())]);
        let kind: Kind = key.kind();
        match rng.u8(..9) {
            0 => cache.map(key, 0)?.read(0, &mut [0; 64]),
            1 => cache.map(key, 0)?.write(0, &[1; 64]),
            2 => cache.map(key, 0).map(|mapping| mapping.release_after(&Stream::DEFAULT)),
            3 => cache.try_map(key, 0).map(drop),
            4 => cache.trim().map(drop),
            5 => {
                let key = offered.insert(SharedBuffer::with_kind(kind, 0, LEN)?).key();
                let note = [&self.mailbox.address().to_bytes()[..], &key.to_bytes()].concat();
                self.notifier.send(&note, PATIENCE)
            }
            6 => match self.mailbox.receive(Duration::ZERO)? {
                Some(note) => cache.map(&RemoteKey::from_bytes(&note.bytes)?, 0).map(drop),
                None => Ok(()),
            },
            _ => {
                let (op, method) = ([Op::Read, Op::Write][rng.usize(..2)], METHODS[rng.usize(..2)]);
                let transfer = prepare(op, key, &self.local, method)?;
                transfer.post(Post::now().notify(&self.notifier, b"done"))?;
                if rng.bool() { transfer.wait(PATIENCE) } else { Ok(()) }
            }
        }
    }
}
