//! Peers in other namespaces and of other users. No process here keeps root's rights.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cuda_ipc_cache::{Kind, Peer, register};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, geteuid, pidfd_getfd, pidfd_open};
use testkit::{Memory, Process, Spawn, Test, World, sim, skip, tests};

use super::steps::{BRIEFLY, LEN, Steps};

pub const USER: u32 = 61_001;
const OTHER_USER: u32 = 61_002;
const PID: &[&str] = &["--pid", "--fork"];
pub const NETWORK: &[&str] = &["--net"];
const BOTH: &[&str] = &["--net", "--pid", "--fork"];

pub fn tests() -> Vec<Test> {
    tests![
        siblings_that_may_not_trace_each_other_share_memory: Kind::ALL,
        equal_pids_in_separate_namespaces_are_separate_peers: Kind::ALL,
        a_driver_that_refuses_equal_pids_is_explained,
        one_shared_directory_joins_separate_networks: Kind::ALL,
        another_network_is_unreachable_and_the_error_names_the_setting,
        another_user_is_denied_and_the_error_names_the_setting,
        another_user_maps_once_the_exporter_allows_it: Kind::ALL,
        a_directory_that_cannot_be_written_stops_only_an_exporter,
        socket_files_of_crashed_processes_are_cleared_and_no_others,
    ]
}

/// Describes a process in new namespaces of these kinds.
pub fn contained<'a>(world: &'a World, name: &str, namespaces: &[&str]) -> Spawn<'a> {
    let rights: &[&str] = if geteuid().is_root() { &[] } else { &["--user", "--map-root-user"] };
    let unshare = [&["unshare"], rights, namespaces].concat();
    let tried = Command::new("env").args(&unshare).arg("true").stderr(Stdio::null()).status();
    if !tried.is_ok_and(|status| status.success()) {
        skip(format!("this machine forbids `{}`", unshare.join(" ")));
    }
    world.process(name).under(&unshare)
}

/// Starts a process that no sibling may trace. Where the tests run as root, it becomes `user`.
pub fn start_as(user: u32, spawn: Spawn) -> Process {
    if user != USER && !geteuid().is_root() {
        skip("only root can run a process as another user");
    }
    let process = spawn.spawn();
    let has_changed = process.run(geteuid().is_root().then_some(user), |user| {
        // The new user may not be able to reach the driver's file.
        testkit::symbol("cuInit");
        // SAFETY: the only pointer is that of an empty list.
        unsafe {
            let change =
                |id| libc::setgroups(0, std::ptr::null()) | libc::setgid(id) | libc::setuid(id);
            user.map_or(0, change) | libc::prctl(libc::PR_SET_DUMPABLE, 0) == 0
        }
    });
    if !has_changed {
        skip("this machine forbids a change of user");
    }
    process
}

pub fn directory(world: &World, name: &str, mode: u32) -> PathBuf {
    let path = world.dir().join(name);
    std::fs::create_dir(&path).unwrap();
    std::fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    path
}

/// Maps, revokes under a lease, and loses first an importer and then the exporter.
pub fn share_revoke_and_kill(
    world: &World,
    kind: Kind,
    exporter: Process,
    new: impl Fn(&str) -> Process,
) -> Peer {
    let (importer, dying) = (new("importer"), new("dying"));
    let (first, second) = (exporter.share(kind, LEN), exporter.share(kind, LEN));
    let lease = importer.lease(&first);
    importer.read(&second);

    let [holder] = exporter.revoke(&first, BRIEFLY)[..] else { panic!("one process holds it") };
    assert_eq!(holder.id, importer.peer().id);
    importer.release(lease);
    exporter.revoke_and_free(&first);

    let third = exporter.share(kind, LEN);
    dying.lease(&third);
    drop(dying);
    exporter.revoke_and_free(&third);
    world.assert_no_early_free();

    drop(exporter);
    importer.eventually_maps_nothing();
    testkit::eventually("it is gone", || importer.fails_to_map(&second.key).0 == "PeerGone");
    holder
}

fn siblings_that_may_not_trace_each_other_share_memory(kind: Kind) {
    let world = World::new();
    let exporter = start_as(USER, world.process("exporter"));
    let pid = exporter.pid();
    let holder = share_revoke_and_kill(&world, kind, exporter, |name| {
        let importer = start_as(USER, world.process(name));
        importer.run(pid, |pid| {
            let pidfd = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty());
            assert!(pidfd.and_then(|it| pidfd_getfd(it, 1, PidfdGetfdFlags::empty())).is_err());
        });
        importer
    });
    assert!(holder.pid.is_some());
}

fn equal_pids_in_separate_namespaces_are_separate_peers(kind: Kind) {
    if testkit::is_real() && kind == Kind::Legacy {
        skip("some drivers refuse legacy handles between equal pids");
    }
    let lenient = sim::Config { equal_pids_refused: false, ..<_>::default() };
    let world = if testkit::is_real() { World::new() } else { World::simulated(&lenient) };
    let new = |name: &str| {
        let process = start_as(USER, contained(&world, name, PID));
        assert_eq!(process.run((), |()| std::process::id()), 1);
        process
    };
    let holder = share_revoke_and_kill(&world, kind, new("exporter"), new);
    assert_eq!(holder.pid, None);
}

fn a_driver_that_refuses_equal_pids_is_explained() {
    let world = World::simulated(&sim::Config { equal_pids_refused: true, ..<_>::default() });
    let [exporter, importer] = ["e", "m"].map(|name| start_as(USER, contained(&world, name, PID)));

    let (error, message) = importer.fails_to_map(&exporter.share(Kind::Legacy, LEN).key);

    assert_eq!(error, "Unsupported");
    assert!(message.contains("same pid number (1); share a pid namespace"), "{message}");
    importer.read(&exporter.share(Kind::VmmFd, LEN));
    importer.read(&exporter.share(Kind::PoolFd, LEN));
}

fn one_shared_directory_joins_separate_networks(kind: Kind) {
    let world = World::new();
    // Longer than a socket's path may be, and known to each side by another name.
    let sockets = directory(&world, &"long".repeat(30), 0o1777);
    let mounted = world.dir().join("mounted");
    std::os::unix::fs::symlink(&sockets, &mounted).unwrap();
    let namespaces = if kind == Kind::Legacy { NETWORK } else { BOTH };
    let new = |name: &str, dir: &Path| {
        start_as(USER, contained(&world, name, namespaces).set("SOCKET_DIR", dir))
    };
    share_revoke_and_kill(&world, kind, new("exporter", &sockets), |name| new(name, &mounted));
}

fn another_network_is_unreachable_and_the_error_names_the_setting() {
    let world = World::new();
    let [one, another] = ["one", "another"].map(|name| directory(&world, name, 0o1777));
    let (one, another, none) = (one.as_path(), another.as_path(), Path::new(""));
    for dirs in [[none, none], [one, none], [none, one], [one, another]] {
        let [exporter, importer] = [0, 1].map(|side| {
            let spawn = contained(&world, &format!("{side} of {dirs:?}"), NETWORK);
            start_as(USER, spawn.set("SOCKET_DIR", dirs[side]))
        });

        let (error, message) = importer.fails_to_map(&exporter.share(Kind::Legacy, LEN).key);

        assert_eq!(error, "Unreachable", "{dirs:?}");
        assert!(message.contains("CUDA_IPC_CACHE_SOCKET_DIR"), "{message}");
    }
}

fn another_user_is_denied_and_the_error_names_the_setting() {
    for namespaces in [&[], NETWORK] {
        let world = World::new();
        let sockets = directory(&world, "sockets", 0o1777);
        let new = |name| contained(&world, name, namespaces).set("SOCKET_DIR", &sockets);
        // The setting is the exporter's to give.
        let importer = start_as(OTHER_USER, new("importer").set("ALLOW_OTHER_USERS", "yes"));
        let exporter = start_as(USER, new("exporter"));
        let shared = exporter.share(Kind::VmmFd, LEN);

        let (error, message) = importer.fails_to_map(&shared.key);

        assert_eq!(error, "Denied");
        assert!(message.contains("CUDA_IPC_CACHE_ALLOW_OTHER_USERS=yes"), "{message}");
        exporter.revoke_and_free(&shared);
    }
}

fn another_user_maps_once_the_exporter_allows_it(kind: Kind) {
    for namespaces in [&[], NETWORK] {
        let world = World::new();
        let sockets = directory(&world, "sockets", 0o1777);
        let new = |name: &str| contained(&world, name, namespaces).set("SOCKET_DIR", &sockets);
        let exporter = start_as(USER, new("exporter").set("ALLOW_OTHER_USERS", "Yes"));
        share_revoke_and_kill(&world, kind, exporter, |name| start_as(OTHER_USER, new(name)));
    }
}

fn a_directory_that_cannot_be_written_stops_only_an_exporter() {
    let world = World::new();
    let sockets = directory(&world, "sockets", 0o1777);
    let new = |name| contained(&world, name, NETWORK).set("SOCKET_DIR", &sockets);
    let reader = start_as(OTHER_USER, new("reader"));
    let exporter = start_as(USER, new("exporter").set("ALLOW_OTHER_USERS", "yes"));
    let shared = exporter.share(Kind::VmmFd, LEN);
    std::fs::set_permissions(&sockets, Permissions::from_mode(0o755)).unwrap();

    reader.read(&shared);

    let message = reader.run((), |()| {
        // SAFETY: the memory is never freed.
        unsafe { register(Memory::new(Kind::Legacy, 0, LEN).ptr, LEN) }.unwrap_err().to_string()
    });
    assert!(message.contains("CUDA_IPC_CACHE_SOCKET_DIR: Permission denied"), "{message}");
}

fn socket_files_of_crashed_processes_are_cleared_and_no_others() {
    let world = World::new();
    let sockets = directory(&world, "sockets", 0o1777);
    let files = || {
        let files = std::fs::read_dir(&sockets).unwrap();
        BTreeSet::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()))
    };
    let start = |name| {
        let process = world.process(name).set("SOCKET_DIR", &sockets).spawn();
        let file = format!("cuda-ipc-cache.{}", process.share(Kind::Legacy, LEN).key.exporter());
        assert!(files().contains(&file));
        (process, file)
    };
    let [(crashed, _), (stopped, stopped_file), (exited, _)] = ["c", "s", "e"].map(start);
    // A plain file with such a name, and a dead socket of another program's.
    let mut kept = BTreeSet::from([format!("cuda-ipc-cache.{:032x}", 7), "other.sock".into()]);
    std::fs::write(sockets.join(kept.first().unwrap()), "").unwrap();
    drop(std::os::unix::net::UnixListener::bind(sockets.join("other.sock")).unwrap());

    exited.return_from_main(0).assert_silent(0);
    crashed.kill();
    stopped.stop();
    assert_eq!(files().len(), 4, "only an exit removes its own file");
    let (_next, next_file) = start("next");

    kept.extend([stopped_file, next_file]);
    assert_eq!(files(), kept);
}
