//! Processes that fork, stop, die and hide from each other on one machine.

use std::os::unix::process::ExitStatusExt;

use cuda_ipc_cache_sim::Machine;

use crate::cuda::*;
use crate::story::{Process, Wire, eventually, expect, machine, pair, role, solo};

#[test]
fn the_cpu_cannot_read_a_device_pointer() {
    role("reader", |_| {
        enter(0);
        // SAFETY: none; the fault is what this process is for.
        unsafe { (filled(1, 1) as *const u8).read_volatile() };
    });
    assert_eq!(Process::start(&machine(""), "reader").0.status().signal(), Some(libc::SIGSEGV));
}

#[test]
fn a_full_gpu_gives_out_of_memory_until_the_last_importer_lets_go() {
    let exporter = |wire: Wire| {
        enter(0);
        let address = filled(6 * MIB, 1);
        wire.send(export(address));
        wire.meet();
        ok!(cuMemFree_v2(address));
        assert_eq!([4 * MIB, u64::MAX].map(|size| code!(cuMemAlloc_v2(&mut 0u64, size))), [2, 2]);
        wire.meet();
        eventually(|| code!(cuMemAlloc_v2(&mut 0u64, 8 * MIB)) == 0);
    };
    pair("memory=8388608", exporter, |wire| {
        enter(0);
        open(wire.receive());
        wire.meet();
        wire.meet();
    });
}

#[test]
fn a_forked_child_gets_3_and_does_not_hide_its_parents_death() {
    role("parent", |wire| {
        enter(0);
        filled(MIB, 1);
        // SAFETY: no other thread of this process holds a lock.
        if unsafe { libc::fork() } == 0 {
            assert_eq!(code!(cuInit(0)), 3);
            wire.meet();
            wire.outlive();
        }
    });
    let machine = machine("");
    let (parent, wire) = Process::start(&machine, "parent");
    wire.meet();
    parent.finish();
    assert_eq!(machine.memory_in_use(), 0);
    expect(&machine, &["a forked child called cuInit"]);
}

#[test]
fn allocations_take_no_mappings_of_their_own() {
    solo("", || {
        enter(0);
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let before = mappings();
        let addresses: Vec<u64> = (0..20_000).map(|_| get!(cuMemAlloc_v2(2 * MIB))).collect();
        assert!(mappings() < before + 20);
        addresses.iter().for_each(|&address| ok!(cuMemFree_v2(address)));
        assert_eq!(get!(cuMemAlloc_v2(30_000 * MIB)), addresses[0]);
    });
}

/// Later processes take over the dead ones' slots while one survivor keeps their memory open.
#[test]
fn processes_stopped_and_killed_in_mid_call_harm_nobody() {
    const VICTIMS: u8 = 60;
    role("victim", |wire| {
        enter(0);
        let byte = wire.receive().0[0] as u8;
        wire.send(export(filled(4096, byte.into())));
        for size in (1..).map(|step| step % 7 * MIB + 1) {
            let address = get!(cuMemAlloc_v2(size));
            ok!(cuMemsetD8_v2(address, 255, 1));
            export(address);
            ok!(cuMemFree_v2(address));
        }
    });
    role("survivor", |wire| {
        enter(0);
        let addresses = [(); VICTIMS as usize].map(|()| {
            let address = open(wire.receive());
            ok!(cuMemFree_v2(filled(MIB, 255)));
            wire.meet();
            address
        });
        eventually(|| Machine::current().memory_in_use() == u64::from(VICTIMS) * 2 * MIB);
        assert!(addresses.map(byte_at).into_iter().eq(0..VICTIMS));
    });
    let machine = machine("");
    let (survivor, to_survivor) = Process::start(&machine, "survivor");
    for byte in 0..VICTIMS {
        let (victim, to_victim) = Process::start(&machine, "victim");
        to_victim.send(Opaque([byte.into(); 16]));
        let handle = to_victim.receive();
        victim.signal(libc::SIGSTOP);
        to_survivor.send(handle);
        to_survivor.meet();
    }
    survivor.finish();
    assert_eq!(machine.memory_in_use(), 0);
    expect(&machine, &[]);
}

/// Carries on as process 1 of new pid and network namespaces, and as another user.
fn enter_container(user: u32) {
    // SAFETY: no other thread of this process holds a lock, and the first process only waits.
    unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWPID | libc::CLONE_NEWNET), 0);
        let (child, mut status) = (libc::fork(), 0);
        if child != 0 {
            libc::waitpid(child, &raw mut status, 0);
            libc::_exit(libc::WEXITSTATUS(status));
        }
        assert_eq!((libc::setuid(user), libc::getpid()), (0, 1));
    }
}

fn may_make_containers() -> bool {
    let allowed = std::process::Command::new("unshare")
        .args(["--pid", "--net", "--mount", "--setuid=60001", "true"])
        .output();
    let allowed = allowed.is_ok_and(|output| output.status.success());
    if !allowed {
        // Past the test runner's capture.
        let line = b"\nskipped: this user may not create namespaces\n";
        std::io::Write::write_all(&mut std::io::stderr(), line).unwrap();
    }
    allowed
}

#[test]
fn an_ipc_event_needs_the_same_dev_shm() {
    role("exporter", |wire| {
        enter(0);
        let mut handle = Opaque::default();
        ok!(cuIpcGetEventHandle(&mut handle, get!(cuEventCreate(6))));
        wire.send(handle);
        wire.outlive();
    });
    if !may_make_containers() {
        return;
    }
    pair("", drop, |wire| {
        enter(0);
        let handle = wire.receive();
        get!(cuIpcOpenEventHandle(handle));
        let (tmpfs, none) = (c"tmpfs".as_ptr(), std::ptr::null());
        // SAFETY: the strings are C strings, and the mount is private to this thread.
        unsafe {
            assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
            let private = libc::MS_REC | libc::MS_PRIVATE;
            assert_eq!(libc::mount(none, c"/".as_ptr(), none, private, none.cast()), 0);
            assert_eq!(libc::mount(tmpfs, c"/dev/shm".as_ptr(), tmpfs, 0, none.cast()), 0);
        }
        assert_eq!(code!(cuIpcOpenEventHandle(&mut 0u64, handle)), 304);
    });
}

#[test]
fn containers_share_memory_but_equal_pids_are_refused() {
    if !may_make_containers() {
        return;
    }
    let exporter = |wire: Wire| {
        enter_container(60001);
        enter(0);
        let handle = get!(cuMemCreate(2 * MIB, &ChunkProperties::new(POSIX_FD, 0), 0));
        let fd = owned(get!(cuMemExportToShareableHandle(handle, POSIX_FD, 0)));
        ok!(cuMemsetD8_v2(map(handle, 2 * MIB), 8, 1));
        wire.send_fd(fd);
        wire.send(export(filled(1, 1)));
        wire.meet();
    };
    pair("", exporter, |wire| {
        enter_container(60002);
        enter(0);
        assert_eq!(byte_at(map(import_fd(wire.receive_fd()), 2 * MIB)), 8);
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0u64, wire.receive(), 1)), 201);
        wire.meet();
    });
}
