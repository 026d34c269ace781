//! Each driver call of each import and export fails in turn.

use cuda_ipc_cache::{Kind, SharedBuffer};
use testkit::sim::Resources;
use testkit::{
    InContext, Key, MIB, Memory, Process, Shared, Test, cache, cu, eventually, hold, pattern, tests,
};

use super::handles::carry;
use super::steps::*;

const CHUNK: usize = 2 * MIB;
const LEN: usize = 4096;
const THREAD_LOCAL_CAPTURE: u32 = 1;

pub fn tests() -> Vec<Test> {
    tests![
        a_failed_import_leaves_nothing: Kind::ALL,
        a_failed_import_of_a_movers_handles_leaves_nothing: Kind::ALL,
        a_failed_register_leaves_nothing: Kind::ALL,
        a_failed_grant_leaves_nothing: Kind::ALL,
        a_failed_portable_key_leaves_nothing: [Kind::Legacy, Kind::VmmFabric, Kind::PoolFabric],
        a_failed_buffer_leaves_nothing: Kind::ALL,
        a_failure_at_any_chunk_leaves_nothing_however_often: VMM,
    ]
}

/// An error as its message.
type Attempt<T> = Result<T, String>;

/// What a process holds, and the state of its main thread.
#[derive(Debug)]
struct Holdings {
    resources: Resources,
    fds: usize,
    /// From the top down.
    contexts: Vec<usize>,
    capture_mode: u32,
}

/// Leaves out the library's memfds, since one of its threads makes the death flag's at any time.
fn count_fds() -> usize {
    let fds = std::fs::read_dir("/proc/self/fd").unwrap();
    let files = fds.filter_map(|fd| std::fs::read_link(fd.unwrap().path()).ok());
    files.filter(|file| file != std::path::Path::new("/memfd:cuda-ipc-cache (deleted)")).count()
}

impl Holdings {
    /// First has the library let go of its context, so that a leaked retain shows.
    fn of(process: &Process) -> Self {
        let (fds, contexts, capture_mode) = process.run((), |()| {
            cuda_ipc_cache::forget_device(0).unwrap();
            let (mut contexts, mut mode) = (Vec::new(), THREAD_LOCAL_CAPTURE);
            while let context @ 1.. = current_context() {
                contexts.push(context);
                cu!(cuCtxPopCurrent_v2(&mut 0usize));
            }
            contexts.iter().rev().for_each(|&context| cu!(cuCtxPushCurrent_v2(context)));
            cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
            (count_fds(), contexts, mode)
        });
        Self { resources: process.controls().resources(), fds, contexts, capture_mode }
    }

    /// Some of the letting go follows the answer, on the library's threads.
    #[track_caller]
    fn assert_restored(&self, process: &Process, after: &str) {
        let start = std::time::Instant::now();
        let mut now = Self::of(process);
        assert_eq!(
            (&now.contexts, now.capture_mode),
            (&self.contexts, self.capture_mode),
            "{after}"
        );
        eventually("it holds what it held", || {
            assert!(start.elapsed() < testkit::PATIENCE / 2, "{after}: {now:?}, not {self:?}");
            now = Self::of(process);
            // An fd that was on its way out may have been counted at the start.
            now.resources == self.resources && now.fds <= self.fds
        });
    }
}

/// Fails each of the calls that `victim` makes during `attempt`: first on a thread with no context,
/// then on one with another device's. `undo` checks and drops what a good attempt has made.
fn fail_each_call<T>(victim: &Process, attempt: impl Fn() -> Attempt<T>, undo: impl Fn(T)) {
    let controls = victim.controls();
    controls.record(true);
    undo(attempt().unwrap());
    for code in [UNKNOWN, OUT_OF_MEMORY] {
        // The first look sets the capture mode.
        Holdings::of(victim);
        let (mut before, mut errors) = (Holdings::of(victim), 0);
        for n in 1.. {
            controls.clear_calls();
            controls.fail_nth("*", n, code);
            let outcome = attempt();
            controls.clear_failures();
            let failed = controls.calls().into_iter().find(|call| call.result == Some(code));
            let Some(call) = failed.map(|call| call.symbol) else {
                undo(outcome.unwrap());
                break;
            };
            match outcome {
                Ok(made) => undo(made),
                Err(message) => {
                    assert!(message.contains(call), "{message}");
                    errors += 1;
                }
            }
            if call == "cuMemRelease" {
                // The driver has refused to take the handle back. All that can be done is to say so.
                assert!(victim.logs().last().unwrap().starts_with("WARN cannot release a VMM"));
                before.resources.vmm_handles += 1;
            }
            before.assert_restored(victim, &format!("call {n}, {call}, gave {code}"));
            undo(attempt().unwrap());
            before.assert_restored(victim, &format!("the retry after call {n}, {call}"));
        }
        assert_ne!(errors, 0);
        victim.run((), |()| std::mem::forget(InContext::of(1)));
    }
}

/// VMM memory has three chunks, so that the last takes a second request.
fn allocate(exporter: &Process, kind: Kind) -> Memory {
    exporter.run(kind, |kind| {
        let memory = match VMM.contains(&kind) {
            true => Memory::of_chunks(kind, 0, &[CHUNK; 3]),
            false => Memory::new(kind, 0, CHUNK),
        };
        memory.write(0, &pattern(1, LEN));
        memory
    })
}

fn map(importer: &Process, key: &Key) -> Attempt<()> {
    importer.run(key.clone(), |key| cache().map(&key, 0).map(drop).map_err(|e| e.to_string()))
}

fn read_and_close(key: &cuda_ipc_cache::RemoteKey) {
    assert!(bytes_behind(&key.slice(0, LEN).unwrap()) == pattern(1, LEN));
    assert_eq!(cache().trim().unwrap().closed, 1);
}

/// A key to all of `memory`, and a check that no importer holds a grant on it.
fn share(exporter: &Process, memory: Memory) -> (Key, impl FnOnce()) {
    let (key, registration) = exporter.run(memory, |memory| {
        let registration = register(memory.ptr, memory.len).unwrap();
        (Key::from(registration.key()), hold(registration))
    });
    (key, move || exporter.run(registration, |r| r.take().revoke(testkit::PATIENCE / 2).unwrap()))
}

fn a_failed_import_leaves_nothing(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let (key, revoke) = share(&exporter, allocate(&exporter, kind));
    let undo = |()| importer.run(key.clone(), |key| read_and_close(&key));
    fail_each_call(&importer, || map(&importer, &key), undo);
    revoke();
}

fn a_failed_import_of_a_movers_handles_leaves_nothing(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let memory = exporter.run(kind, |kind| Memory::new(kind, 0, CHUNK).fill(1));
    let key = carry(&world, (&exporter, &importer), memory, true);
    fail_each_call(
        &importer,
        || importer.run(key, |key| cache().map(&key.get(), 0).map(drop).map_err(|e| e.to_string())),
        |()| importer.run(key, |key| read_and_close(&key.get())),
    );
}

fn a_failed_register_leaves_nothing(kind: Kind) {
    for setting in ["", "legacy_capable_reads_false"] {
        let world = simulated(setting);
        let exporter = world.spawn("exporter");
        let memory = allocate(&exporter, kind);
        let attempt = || {
            exporter.run(memory, |m| register(m.ptr, m.len).map(hold).map_err(|e| e.to_string()))
        };
        fail_each_call(&exporter, attempt, |registration| exporter.release(registration));
        exporter.run(memory, |memory| {
            memory.free();
            assert_eq!(cuda_ipc_cache::collect().unwrap(), 0, "a registration is left");
        });
    }
}

fn a_failed_grant_leaves_nothing(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let (key, revoke) = share(&exporter, allocate(&exporter, kind));
    let undo = |()| importer.run(key.clone(), |key| read_and_close(&key));
    fail_each_call(&exporter, || map(&importer, &key), undo);
    assert_eq!(without_contexts(importer.controls().resources()), Resources::default());
    revoke();
}

fn a_failed_portable_key_leaves_nothing(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let memory = allocate(&exporter, kind);
    let registration = exporter.run(memory, |m| hold(register(m.ptr, m.len).unwrap()));
    fail_each_call(
        &exporter,
        || {
            exporter.run(registration, |r| {
                testkit::portable_key(&r.get()).map(Key).map_err(|e| e.to_string())
            })
        },
        |key| importer.run(key, |key| read_and_close(&key)),
    );
}

fn a_failed_buffer_leaves_nothing(kind: Kind) {
    let world = simulated("");
    let host = world.spawn("host");
    let attempt = || {
        host.run(kind, |k| SharedBuffer::with_kind(k, 0, LEN).map(hold).map_err(|e| e.to_string()))
    };
    fail_each_call(&host, attempt, |buffer| {
        host.run(buffer, |b| b.take().write(0, &[1; LEN]).unwrap())
    });
}

fn a_failure_at_any_chunk_leaves_nothing_however_often(kind: Kind) {
    // The chunks come in three answers.
    const CHUNKS: usize = 36;
    let world = simulated("");
    let (exporter, importer) = world.pair();
    importer.read(&exporter.run((), |()| Shared::new(Memory::new(Kind::Legacy, 0, 8), 8)));
    let memory = exporter.run(kind, |kind| Memory::of_chunks(kind, 0, &[CHUNK; CHUNKS]));
    let (key, revoke) = share(&exporter, memory);
    let before = [&exporter, &importer].map(|process| {
        Holdings::of(process);
        (process, Holdings::of(process))
    });

    for (victim, call) in [
        (&exporter, "cuMemExportToShareableHandle"),
        (&importer, "cuMemImportFromShareableHandle"),
        (&importer, "cuMemMap"),
    ] {
        for chunk in (1..=CHUNKS as u64).cycle().take(3 * CHUNKS) {
            victim.controls().fail_nth(call, chunk, UNKNOWN);
            assert!(map(&importer, &key).unwrap_err().contains(call));
        }
        before.iter().for_each(|(process, held)| held.assert_restored(process, call));
    }
    map(&importer, &key).unwrap();
    revoke();
}
