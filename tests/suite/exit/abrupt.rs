//! Ends at which none of our code runs, and the exit of a forked child.

use std::os::unix::process::ExitStatusExt;

use cuda_ipc_cache::{RegionCache, is_initialized, shutdown};
use testkit::{Process, Test, tests};

use super::stage::{Stage, on_simulator, outcome};

pub fn tests() -> Vec<Test> {
    tests![
        survivors_reclaim_everything_after_sigkill,
        survivors_reclaim_everything_after_a_segfault,
        survivors_reclaim_everything_after_abort,
        a_forked_child_may_drop_everything_and_exit,
    ]
}

fn survive(signal: i32, end: fn(&Process)) {
    let stage = Stage::new();
    let sockets = stage.world.dir().join("sockets");
    std::fs::create_dir(&sockets).unwrap();
    let [victim, next] =
        ["victim", "next run"].map(|name| stage.process(name).set("SOCKET_DIR", &sockets).spawn());
    stage.equip(&victim);
    // SAFETY: this only keeps the process from writing a core file.
    victim.run((), |()| _ = unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) });
    end(&victim);
    let ending = victim.wait();
    assert_eq!((ending.status.signal(), &*ending.stderr), (Some(signal), ""), "{ending:#?}");
    stage.await_partner_lets_go();

    stage.equip(&next);
    next.return_from_main(0).assert_silent(0);
    stage.finish();
}

fn survivors_reclaim_everything_after_sigkill() {
    survive(libc::SIGKILL, |victim| victim.signal(libc::SIGKILL));
}

fn survivors_reclaim_everything_after_a_segfault() {
    survive(libc::SIGSEGV, |victim| {
        // SAFETY: nothing is mapped in the first page, so the write only faults.
        victim.start((), |()| unsafe { std::ptr::dangling_mut::<u64>().write_volatile(0) });
    });
}

fn survivors_reclaim_everything_after_abort() {
    survive(libc::SIGABRT, |victim| _ = victim.start::<_, ()>((), |()| std::process::abort()));
}

fn a_forked_child_may_drop_everything_and_exit() {
    let stage = Stage::new();
    let (parent, handles) = stage.subject("parent");
    let status = parent.run(handles, |handles| {
        // SAFETY: the child only uses this library and `exit`, and is waited for.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let refusals = [outcome(RegionCache::global()), outcome(shutdown())];
                drop(handles.take());
                libc::exit(if refusals == ["Forked"; 2] && !is_initialized() { 5 } else { 1 });
            }
            let mut status = 0;
            libc::waitpid(child, &mut status, 0);
            status
        }
    });
    assert_eq!(std::process::ExitStatus::from_raw(status).code(), Some(5));

    parent.run((handles, stage.leased.clone()), |(handles, leased)| {
        leased.iter().zip(&handles.get().leases).for_each(|(shared, lease)| shared.check(lease));
    });
    on_simulator(&parent, |driver| driver.clear_calls());
    parent.return_from_main(0).assert_silent(0);
    on_simulator(&parent, super::stage::assert_only_idle_mappings_closed);
    stage.finish();
}
