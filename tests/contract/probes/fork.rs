//! What a forked child can do, and what that does to its parent.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::{Handle, Import, contents};
use crate::journal::{Journal, see};
use crate::lab::describe;
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("A fork after cuInit")
        .case("an importer forks", |lab| lab.with_local_kinds((), |((), handles)| fork(handles)))
}

fn fork(handles: Vec<Handle>) -> Answer {
    let imports = handles.iter().map(Handle::open).collect::<Answer<Vec<_>>>()?;
    let mut status = 0;
    // SAFETY: no other thread of ours runs, and whether the driver's matter is the question.
    unsafe {
        match libc::fork() {
            0 => in_child(&imports),
            pid => {
                assert!(pid > 0 && libc::waitpid(pid, &mut status, 0) == pid, "fork or wait failed")
            }
        }
    }
    let (journal, ending) = (Journal::of_this_process(), describe(ExitStatus::from_raw(status)));
    if journal.blame(&ending) {
        return Ok(());
    }
    journal.answer("the child", &ending);
    see("parent: cuDeviceGetCount", || cuDeviceGetCount(&mut 0));
    for import in imports {
        see(&format!("parent: read {}", import.kind), || contents(import.ptr));
        see(&format!("parent: close {}", import.kind), || import.close());
    }
    Ok(())
}

fn in_child(imports: &[Import]) -> ! {
    // SAFETY: `alarm` has no preconditions.
    unsafe { libc::alarm(10) };
    see("child: cuDeviceGetCount", || cuDeviceGetCount(&mut 0));
    see("child: cuInit", || cuInit(0));
    see("child: cuDeviceGetCount after cuInit", || cuDeviceGetCount(&mut 0));
    see("child: cuDriverGetVersion", || cuDriverGetVersion(&mut 0));
    for import in imports {
        see(&format!("child: close {}", import.kind), || import.close());
    }
    std::process::exit(0)
}
