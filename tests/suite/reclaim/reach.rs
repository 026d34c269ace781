//! Peers whose boot ids differ or are hidden, and socket files that a cleaner removes.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cuda_ipc_cache::{Kind, register};
use testkit::{Key, Memory, Process, Test, World, cache, eventually, tests};

use super::containers::{NETWORK, USER, contained, directory, share_revoke_and_kill, start_as};
use super::steps::LEN;

pub fn tests() -> Vec<Test> {
    tests![
        whoever_answers_is_on_this_node_whatever_its_boot_id,
        the_boot_id_explains_why_nobody_answers,
        a_portable_legacy_key_maps_if_its_exporter_answers,
        a_removed_socket_file_or_directory_is_made_again,
        the_files_of_others_wake_nobody,
        a_process_without_its_socket_file_has_exited_only_once_it_has,
    ]
}

/// What a process finds in `/proc`.
#[derive(Clone, Copy, Debug)]
enum Proc {
    Real,
    OwnBootId,
    /// No boot id, and no namespaces for the main thread.
    Hidden,
}

fn start(world: &World, name: &str, proc: Proc, namespaces: &[&str], sockets: &Path) -> Process {
    let hide = "mount -t tmpfs none /proc/sys/kernel/random";
    let prepare = match proc {
        Proc::Real => "true".into(),
        Proc::OwnBootId => format!("{hide} && echo $$ >/proc/sys/kernel/random/boot_id"),
        Proc::Hidden => format!("{hide} && mount -t tmpfs none /proc/$$/task/$$/ns"),
    };
    let script = format!("umask 022 && {prepare} && exec \"$@\"");
    let wrapper = [namespaces, &["--mount", "sh", "-c", &script, "sh"]].concat();
    start_as(USER, contained(world, name, &wrapper).set("SOCKET_DIR", sockets))
}

fn whoever_answers_is_on_this_node_whatever_its_boot_id() {
    use Proc::*;
    for (exporters, importers) in [(OwnBootId, Real), (Hidden, Real), (Hidden, Hidden)] {
        for namespaces in [&[], NETWORK] {
            let world = World::new();
            let sockets = directory(&world, "sockets", 0o1777);
            let sockets = if namespaces.is_empty() { Path::new("") } else { &sockets };
            let exporter = start(&world, "exporter", exporters, namespaces, sockets);
            share_revoke_and_kill(&world, Kind::Legacy, exporter, |name| {
                start(&world, name, importers, namespaces, sockets)
            });
        }
    }
}

fn the_boot_id_explains_why_nobody_answers() {
    let world = World::new();
    let importer = start(&world, "importer", Proc::Real, &[], Path::new(""));
    for (proc, cause) in [(Proc::OwnBootId, "another boot id"), (Proc::Hidden, "has exited, is on")]
    {
        let exporter = start(&world, &format!("{proc:?}"), proc, NETWORK, Path::new(""));

        let (error, message) = importer.fails_to_map(&exporter.share(Kind::Legacy, LEN).key);

        assert_eq!(error, "Unreachable");
        assert!(message.contains(cause), "{message}");
    }
}

fn a_portable_legacy_key_maps_if_its_exporter_answers() {
    let world = World::new();
    let importer = start(&world, "importer", Proc::Real, &[], Path::new(""));
    let map = |name, proc, namespaces| {
        let exporter = start(&world, name, proc, namespaces, Path::new(""));
        let key = exporter.run((), |()| {
            // SAFETY: the memory is never freed.
            let registration = unsafe { register(Memory::new(Kind::Legacy, 0, LEN).ptr, LEN) };
            Key(testkit::portable_key(Box::leak(Box::new(registration.unwrap()))).unwrap())
        });
        importer.run(key, |key| {
            let mapped = cache().map(&key, 0).map(drop).map_err(|error| error.to_string());
            cache().trim().unwrap();
            mapped
        })
    };
    assert_eq!(map("answers", Proc::OwnBootId, &[]), Ok(()));
    assert_eq!(map("has no boot id", Proc::Hidden, NETWORK), Ok(()));
    let refusal = map("silent", Proc::OwnBootId, NETWORK).unwrap_err();
    assert!(refusal.contains("on another node"), "{refusal}");
}

fn a_removed_socket_file_or_directory_is_made_again() {
    let world = World::new();
    let parent = directory(&world, "run", 0o777);
    let sockets = directory(&world, "run/sockets", 0o1777);
    let new = |name: &str| start(&world, name, Proc::Real, NETWORK, &sockets);
    let (exporter, early) = (new("exporter"), new("early"));
    let shared = exporter.share(Kind::VmmFd, LEN);
    let file = sockets.join(format!("cuda-ipc-cache.{}", shared.key.exporter()));
    early.share(Kind::VmmFd, LEN);
    let cleaners: [&dyn Fn() -> std::io::Result<()>; 4] = [
        &|| std::fs::remove_file(&file),
        &|| std::fs::remove_dir_all(&sockets),
        &|| std::fs::rename(&sockets, parent.join("moved")),
        &|| std::fs::remove_file(&file),
    ];
    for (round, clean) in cleaners.into_iter().enumerate() {
        // On a slow machine, a repair could come between two steps of the cleaner's.
        [&exporter, &early].into_iter().for_each(Process::stop);
        clean().unwrap();
        [&exporter, &early].into_iter().for_each(|process| process.signal(libc::SIGCONT));

        eventually("the file is back", || file.exists());
        new(&format!("importer {round}")).read(&shared);
    }
    assert_eq!(sockets.metadata().unwrap().permissions().mode() & 0o7777, 0o1777);
    // Each finds the other in a directory that neither started with.
    early.read(&shared);
    let late = new("late");
    early.read(&late.share(Kind::VmmFd, LEN));
    exporter.return_from_main(0).assert_silent(0);
    assert!(!file.exists());
}

fn the_files_of_others_wake_nobody() {
    let world = World::new();
    let sockets = directory(&world, "sockets", 0o1777);
    // In a network of its own, where the surveys of other tests do not reach it.
    let idle = contained(&world, "idle", NETWORK).set("SOCKET_DIR", &sockets).spawn();
    idle.share(Kind::Legacy, LEN);
    let sleeps = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", idle.pid())).unwrap();
        let mut all = threads.map(|it| std::fs::read_to_string(it.unwrap().path().join("status")));
        let status = all.find_map(|it| it.ok().filter(|text| text.contains("cic-sockets")))?;
        let count = status.lines().find(|line| line.starts_with("voluntary_ctxt"))?;
        status.contains("(sleeping)").then(|| count.to_owned())
    };
    let mut other = 0;
    // The thread may sleep on a lock while it starts, so the first round can differ.
    eventually("another process comes and goes unnoticed", || {
        let before = sleeps();
        other += 1;
        let process = world.process(&format!("{other}")).set("SOCKET_DIR", &sockets).spawn();
        process.share(Kind::Legacy, LEN);
        process.return_from_main(0);
        before.is_some() && sleeps() == before
    });
}

fn a_process_without_its_socket_file_has_exited_only_once_it_has() {
    let world = World::new();
    let sockets = directory(&world, "sockets", 0o1777);
    let new = |name| contained(&world, name, NETWORK).set("SOCKET_DIR", &sockets);
    let (exporter, patient) = (start_as(USER, new("exporter")), start_as(USER, new("patient")));
    let hasty = start_as(USER, new("hasty").set("PEER_TIMEOUT", "50ms"));
    let shared = exporter.share(Kind::VmmFd, LEN);
    exporter.stop();
    std::fs::remove_file(sockets.join(format!("cuda-ipc-cache.{}", shared.key.exporter())))
        .unwrap();

    assert_eq!(hasty.fails_to_map(&shared.key).0, "Timeout");
    exporter.signal(libc::SIGCONT);
    patient.read(&shared);

    exporter.return_from_main(0);
    assert_eq!(hasty.fails_to_map(&shared.key).0, "PeerGone");
}
