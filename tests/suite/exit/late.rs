//! The moments at which a host's code can run while its process exits.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use borsh::{BorshDeserialize, BorshSerialize};
use testkit::Ending;

/// In the order in which they come.
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub enum Moment {
    ThreadLocalDestructor,
    BeforeOurHook,
    BetweenOurHookAndTheDrivers,
    AfterTheDriver,
    ElfDestructor,
}

impl Moment {
    pub const ALL: [Self; 5] = [
        Self::ThreadLocalDestructor,
        Self::BeforeOurHook,
        Self::BetweenOurHookAndTheDrivers,
        Self::AfterTheDriver,
        Self::ElfDestructor,
    ];
}

const DONE: &str = "the late job has run";

static JOB: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);
static IN_ELF_DESTRUCTOR: AtomicBool = AtomicBool::new(false);

extern "C" fn run_job() {
    if let Some(job) = JOB.lock().unwrap().take() {
        job();
        log::debug!("{DONE}");
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static ELF_DESTRUCTOR: extern "C" fn() = {
    extern "C" fn destructor() {
        if IN_ELF_DESTRUCTOR.load(SeqCst) {
            run_job();
        }
    }
    destructor
};

struct RunsJob;

impl Drop for RunsJob {
    fn drop(&mut self) {
        run_job();
    }
}

/// Chooses when the job of [`defer`] runs. Must come before any use of CUDA, on the main thread.
pub fn choose(moment: Moment) {
    thread_local!(static LOCAL: RunsJob = const { RunsJob });
    match moment {
        Moment::ThreadLocalDestructor => return LOCAL.with(|_| ()),
        Moment::ElfDestructor => return IN_ELF_DESTRUCTOR.store(true, SeqCst),
        Moment::BeforeOurHook => _ = cuda_ipc_cache::own_id().unwrap(),
        Moment::BetweenOurHookAndTheDrivers => _ = testkit::symbol("cuInit"),
        Moment::AfterTheDriver => {}
    }
    // SAFETY: the handler is a plain function of this executable.
    assert_eq!(unsafe { libc::atexit(run_job) }, 0);
}

pub fn defer(job: impl FnOnce() + Send + 'static) {
    *JOB.lock().unwrap() = Some(Box::new(job));
}

#[track_caller]
pub fn assert_job_ran(ending: &Ending) {
    assert!(ending.logs.iter().any(|line| line.ends_with(DONE)), "{ending:#?}");
}
