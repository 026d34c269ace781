//! What the driver answers at each stage of exit.

use std::sync::{Mutex, OnceLock};
use std::thread::JoinHandle;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::abilities::start_cudart;
use crate::answer::{Answer, Refusal};
use crate::cuda::*;
use crate::handles::{Handle, Import};
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
enum Closer {
    BeforeInit,
    AfterInit,
    Destructor,
    Racer,
    BeforeCudart { retains: bool },
    AfterCudart,
}

pub fn probe() -> Probe {
    let cases = [
        ("a handler registered before cuInit", Closer::BeforeInit),
        ("a handler registered after cuInit", Closer::AfterInit),
        ("the executable's destructor", Closer::Destructor),
        ("a thread that races exit", Closer::Racer),
        ("a handler registered before cudart starts", Closer::BeforeCudart { retains: true }),
        ("the same, when only cudart retains the context", Closer::BeforeCudart { retains: false }),
        ("a handler registered after cudart starts", Closer::AfterCudart),
    ];
    let add = |probe: Probe, (name, closer)| probe.case(name, move |lab| play(lab, closer));
    cases.into_iter().fold(Probe::new("Closing mappings at exit"), add)
}

/// The context and the mappings that are open at exit.
static HELD: OnceLock<(u64, Vec<Import>)> = OnceLock::new();
static CLOSER: OnceLock<Closer> = OnceLock::new();
static RACER: Mutex<Option<JoinHandle<Refusal>>> = Mutex::new(None);

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn destructor() {
        if let Some(Closer::Destructor) = CLOSER.get() {
            close_all();
        }
    }
    destructor
};

fn play(lab: &Lab, closer: Closer) -> Outcome {
    if let Closer::BeforeCudart { .. } | Closer::AfterCudart = closer {
        lab.need("the CUDA runtime on a real driver", |has| has.cudart.then_some(()))?;
    }
    let importer = lab.spawn_untouched("importer");
    lab.run(&importer, closer, start)?;
    let exporter = lab.spawn("exporter")?;
    lab.run(&importer, lab.share_local_kinds(&exporter, &importer)?, |handles| {
        let context = get!(cuCtxGetCurrent(_))?;
        let imports = handles.iter().map(Handle::open).collect::<Answer<_>>()?;
        HELD.get_or_init(|| (context, imports));
        Ok(())
    })?;
    if let Closer::Racer = closer {
        // Other allocations, since closing a second import of one may undo the first.
        lab.run(&importer, lab.share_local_kinds(&exporter, &importer)?, start_racer)?;
    }
    lab.exit(&importer)
}

fn start(closer: Closer) -> Answer {
    // SAFETY: the handler is a function of this executable.
    let register = || assert_eq!(unsafe { libc::atexit(close_all) }, 0);
    let init = || cuInit(0);
    CLOSER.get_or_init(|| closer);
    match closer {
        Closer::BeforeInit | Closer::Racer => register(),
        Closer::Destructor => {}
        Closer::AfterInit => init().map(|()| register())?,
        Closer::BeforeCudart { .. } => init().map(|()| register()).and_then(|()| start_cudart())?,
        Closer::AfterCudart => start_cudart().map(|()| register())?,
    }
    if let Closer::BeforeCudart { retains: false } = closer { Ok(()) } else { enter(0).map(drop) }
}

/// Returns once a thread is opening and closing, which it goes on with until the driver refuses.
fn start_racer(handles: Vec<Handle>) -> Answer {
    let (context, (report, first_round)) = (get!(cuCtxGetCurrent(_))?, std::sync::mpsc::channel());
    let race = move || {
        let round = || handles.iter().try_for_each(|handle| handle.open()?.close());
        let mut outcome = cuCtxPushCurrent_v2(context).and_then(|()| round());
        report.send(outcome.clone()).expect("the main thread waits");
        loop {
            match outcome {
                Ok(()) => outcome = round(),
                Err(refusal) => return refusal,
            }
        }
    };
    *RACER.lock().unwrap() = Some(std::thread::spawn(race));
    first_round.recv().expect("the thread reports")
}

extern "C" fn close_all() {
    let Some((context, imports)) = HELD.get() else { return };
    if let Some(racer) = RACER.lock().unwrap().take() {
        see("what stops the thread", || -> Answer { Err(racer.join().expect("no panic")) });
    }
    see("cuDeviceGetCount", || cuDeviceGetCount(&mut 0));
    see("cuCtxPushCurrent_v2", || cuCtxPushCurrent_v2(*context));
    for import in imports {
        see(&format!("close {}", import.kind), || import.close());
    }
    see("cuCtxPopCurrent_v2", || cuCtxPopCurrent_v2(Some(&mut 0)));
    see("cuDevicePrimaryCtxRelease_v2", || cuDevicePrimaryCtxRelease_v2(0));
}
