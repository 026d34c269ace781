//! What a driver's machine has, which decides the cases to skip.

use std::ffi::{CStr, CString, c_void};
use std::time::{Duration, Instant};

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::Kind;

use crate::answer::{Answer, Refusal};
use crate::cuda::*;
use crate::handles::LEN;
use crate::journal::Journal;
use crate::lab::{Driver, Lab};

#[derive(Clone)]
pub struct Abilities {
    pub driver: Driver,
    pub has: Hardware,
}

#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Hardware {
    pub name: String,
    pub version: i32,
    pub gpus: i32,
    /// A GPU that can reach GPU 0.
    pub peer: Option<i32>,
    /// One that cannot.
    pub non_peer: Option<i32>,
    pub kinds: Vec<Kind>,
    pub cudart: bool,
}

impl Abilities {
    pub fn of(driver: Driver) -> Result<Self, String> {
        let mut abilities = Self { driver, has: Hardware::default() };
        let file = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
        let (journal, deadline) =
            (Journal(file.path().into()), Instant::now() + Duration::from_secs(60));
        let lab = Lab::new(&abilities, &journal, deadline);
        let has = lab.spawn("survey").and_then(|process| {
            let has = lab.run(&process, (), |()| survey())?;
            // The runtime needs the driver's private tables, which the simulator does not have.
            let is_real = matches!(abilities.driver, Driver::Real);
            Ok(Hardware {
                cudart: is_real && lab.run(&process, (), |()| start_cudart()).is_ok(),
                ..has
            })
        });
        drop(lab);
        abilities.has = has.map_err(|stop| format!("the driver does not start ({stop})"))?;
        Ok(abilities)
    }
}

fn survey() -> Answer<Hardware> {
    let mut name = [0u8; 256];
    cuDeviceGetName(name.as_mut_ptr().cast(), 255, 0)?;
    let gpus = get!(cuDeviceGetCount(_))?;
    let with_reach =
        |reach| (1..gpus).find(|&gpu| get!(cuDeviceCanAccessPeer(_, gpu, 0)).ok() == Some(reach));
    let can_make = |&kind: &Kind| match kind {
        Kind::Legacy => true,
        Kind::VmmFd | Kind::VmmFabric => {
            get!(cuMemCreate(_, LEN, &ChunkProperties::new(handle_type(kind), 0), 0)).is_ok()
        }
        Kind::PoolFd | Kind::PoolFabric => {
            get!(cuMemPoolCreate(_, &PoolProperties::new(handle_type(kind), 0)))
                .and_then(|pool| get!(cuMemAllocFromPoolAsync(_, LEN, pool, 0)).map(|_| pool))
                .and_then(|pool| {
                    get!(cuMemPoolExportToShareableHandle(_, pool, handle_type(kind), 0))
                })
                .is_ok()
        }
    };
    Ok(Hardware {
        name: CStr::from_bytes_until_nul(&name).expect("a NUL").to_string_lossy().into(),
        version: get!(cuDriverGetVersion(_))?,
        gpus,
        peer: with_reach(1),
        non_peer: with_reach(0),
        kinds: Kind::ALL.into_iter().filter(can_make).collect(),
        cudart: false,
    })
}

/// Loads the CUDA runtime, from `CIC_TEST_CUDART` or the library path, and has it make its context.
pub fn start_cudart() -> Answer {
    let named = std::env::var("CIC_TEST_CUDART").ok().filter(|path| !path.is_empty());
    let names = named.as_deref().into_iter().chain(["libcudart.so.13", "libcudart.so.12"]);
    let open = |name| {
        // SAFETY: this is NVIDIA's runtime, and the name ends with a NUL.
        let library = unsafe { libc::dlopen(CString::new(name).ok()?.as_ptr(), libc::RTLD_NOW) };
        (!library.is_null()).then_some(library)
    };
    let library = names.filter_map(open).next().expect("a CUDA runtime is installed");
    // SAFETY: the library is open, and this is the signature of `cudaFree`.
    let free: Option<extern "C" fn(*mut c_void) -> i32> =
        unsafe { std::mem::transmute(libc::dlsym(library, c"cudaFree".as_ptr())) };
    Refusal::check("cudaFree", free.expect("the runtime has cudaFree")(std::ptr::null_mut()))
}
