//! NVIDIA's own `libcuda`, on a machine with no GPU. `CIC_TEST_LIBCUDA` lists the libraries to try,
//! separated by colons; conda-forge's `cuda-compat` packages have them.

use std::ffi::{CStr, CString, c_void};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use cuda_ipc_cache::{Config, DriverSource, Error, Kind, RegionCache, SharedBuffer};
use testkit::{MIB, Test, World, sim, skip, tests};

use super::late::{self, Moment};
use super::stage::outcome;

pub fn tests() -> Vec<Test> {
    tests![
        every_symbol_that_we_use_resolves,
        no_device_is_reported_clearly,
        the_probe_sees_deinitialized_from_a_late_exit_handler,
    ]
}

fn libraries() -> Vec<String> {
    let list = std::env::var("CIC_TEST_LIBCUDA").unwrap_or_default();
    let paths = Vec::from_iter(list.split(':').filter(|path| !path.is_empty()).map(String::from));
    if paths.is_empty() {
        skip("CIC_TEST_LIBCUDA names no libcuda.so.1 of NVIDIA's");
    }
    paths
}

static LIBRARY: OnceLock<usize> = OnceLock::new();

fn load(path: String) {
    let name = CString::new(path).unwrap();
    // SAFETY: the user has named this library as a CUDA driver.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "{name:?}, from CIC_TEST_LIBCUDA, does not load");
    LIBRARY.set(library as usize).unwrap();
}

fn nvidia(name: &CStr) -> *const c_void {
    // SAFETY: the library is open.
    unsafe { libc::dlsym(*LIBRARY.get().unwrap() as _, name.as_ptr()) }
}

/// Calls a function of NVIDIA's that takes one argument of this type.
fn call<T>(name: &CStr, argument: T) -> i32 {
    // SAFETY: the callers pass what `cuda.h` declares.
    unsafe { std::mem::transmute::<*const c_void, extern "C" fn(T) -> i32>(nvidia(name))(argument) }
}

fn init_with(resolve: fn(&CStr) -> *const c_void) -> cuda_ipc_cache::Result<()> {
    let mut config = Config::default();
    // SAFETY: both resolvers give a driver's own functions, or one that passes a call on to them.
    config.driver = unsafe { DriverSource::linked(resolve) };
    cuda_ipc_cache::init(config)
}

fn every_symbol_that_we_use_resolves() {
    static ASKED: Mutex<Vec<(String, bool)>> = Mutex::new(Vec::new());
    for path in libraries() {
        let world = World::new();
        let (version, asked) = world.spawn("host").run(path.clone(), |path| {
            load(path);
            let started = outcome(init_with(|name| {
                let found = !nvidia(name).is_null();
                ASKED.lock().unwrap().push((name.to_string_lossy().into(), found));
                nvidia(name)
            }));
            assert!(started == "NoDevice" || started == "Ok", "{started}");
            let mut version = 0i32;
            assert_eq!(call(c"cuDriverGetVersion", &mut version), 0);
            (version, ASKED.lock().unwrap().clone())
        });
        let batches = [("cuMemcpyBatchAsync", 12_080), ("cuMemcpyBatchAsync_v2", 13_000)];
        assert!(batches.iter().all(|(batch, _)| asked.iter().any(|(name, _)| name == batch)));
        let too_new = batches.iter().filter(|(_, since)| version < *since).map(|(name, _)| *name);
        let missing = asked.iter().filter(|(_, found)| !found).map(|(name, _)| &**name);
        let missing = Vec::from_iter(missing);
        assert_eq!(missing, Vec::from_iter(too_new), "{path}");
        println!("{path}: version {version}, {} symbols, lacks {missing:?}", asked.len());
    }
}

fn no_device_is_reported_clearly() {
    for path in libraries() {
        let world = World::new();
        let host =
            world.process("host").set("DRIVER", path).env("CUDA_VISIBLE_DEVICES", "").spawn();
        host.run((), |()| {
            late::choose(Moment::AfterTheDriver);
            late::defer(|| assert!(matches!(RegionCache::global(), Err(Error::DriverShutDown))));
            let error = RegionCache::global().unwrap_err();
            assert!(matches!(error, Error::NoDevice), "{error}");
            assert!(error.to_string().contains("finds no device; check nvidia-smi"));
        });
        let ending = host.return_from_main(3);
        ending.assert_silent(3);
        late::assert_job_ran(&ending);
    }
}

/// With no GPU there is nothing to release, so the simulator supplies the memory and outlives the
/// handler. Only NVIDIA's answer to the probe can keep the free from reaching it.
fn the_probe_sees_deinitialized_from_a_late_exit_handler() {
    static ANSWER: AtomicI32 = AtomicI32::new(0);
    extern "C" fn probe(count: *mut i32) -> i32 {
        ANSWER.store(call(c"cuDeviceGetCount", count), SeqCst);
        match ANSWER.load(SeqCst) {
            4 => 4,
            _ => testkit::cu_code!(cuDeviceGetCount(count)),
        }
    }
    for path in libraries() {
        let world = World::simulated(&sim::Config::default());
        let host = world.spawn("host");
        host.controls().record(true);
        host.run(path, |path| {
            late::choose(Moment::BetweenOurHookAndTheDrivers);
            load(path);
            call(c"cuInit", 0u32);
            init_with(|name| match name.to_str().unwrap() {
                "cuDeviceGetCount" => probe as _,
                name => testkit::symbol(name),
            })
            .unwrap();
            let buffer = SharedBuffer::with_kind(Kind::Legacy, 0, MIB).unwrap();
            late::defer(move || {
                assert_ne!(ANSWER.load(SeqCst), 4, "our hook ran after NVIDIA's");
                drop(buffer);
                assert_eq!(ANSWER.load(SeqCst), 4);
            });
        });
        let ending = host.return_from_main(3);
        ending.assert_silent(3);
        late::assert_job_ran(&ending);
        let notice = "DEBUG cuDeviceGetCount gave CUDA_ERROR_DEINITIALIZED";
        assert!(ending.logs.iter().any(|line| line.starts_with(notice)), "{ending:#?}");
        assert_eq!(host.controls().count("cuMemFree_v2"), 0);
    }
}
