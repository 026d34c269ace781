//! An importer with a stray pointer, in the memory that it shares with its exporter.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use cuda_ipc_cache::Kind;
use testkit::{Test, World, connect, hold, pattern, skip, tests};

use super::steps::{Area, LEN, PATIENTLY, Steps, areas, bytes_of};

pub fn tests() -> Vec<Test> {
    tests![
        an_importer_that_scribbles_on_shared_memory_harms_only_itself,
        an_importer_cannot_make_the_live_table_or_the_death_flag_writable,
    ]
}

fn an_importer_that_scribbles_on_shared_memory_harms_only_itself() {
    let world = World::new();
    let [sender, faulty, other] = ["sender", "faulty", "other"].map(|name| world.spawn(name));
    let (address, mailbox) = sender.open_mailbox();
    let (registered, both) = (sender.share(Kind::Legacy, LEN), sender.send(Kind::Legacy, 1));
    let [(_, _), (opened, notifier)] = [&faulty, &other].map(|importer| {
        importer.read(&registered);
        (importer.open(&both, 1), importer.run(address.clone(), |to| hold(connect(&to))))
    });
    // So that it has a live table of its own.
    let _own = faulty.share(Kind::Legacy, LEN);

    for (seed, byte) in [(2, 0xff), (3, 1), (4, 0)] {
        let unopened = sender.send(Kind::Legacy, seed);
        let mut written = faulty.run(byte, |byte: u8| {
            let scribble = |Area { start, len, name, .. }| {
                // SAFETY: it is mapped for writing, and this process makes no more use of it.
                unsafe { std::ptr::write_bytes(start as *mut u8, byte, len) };
                name
            };
            Vec::from_iter(areas().into_iter().filter(|area| area.is_writable).map(scribble))
        });
        // Its own death flag and live table, and its own rings for notifications and shares.
        written.sort();
        assert_eq!(written, ["", "-live", "-ring", "-ring"]);

        other.release(other.open(&unopened, seed));
        other.run(notifier, |notifier| notifier.get().send(b"intact", PATIENTLY).unwrap());
        sender.run(mailbox, |mailbox| {
            let next = || mailbox.get().receive(PATIENTLY).unwrap();
            assert!(std::iter::from_fn(next).take(2000).any(|note| note.bytes == b"intact"));
        });
        other.read(&registered);
        assert_eq!(sender.blocks_in_use(), 1);
    }

    faulty.kill();
    sender.revoke_and_free(&registered);
    assert_eq!(sender.blocks_in_use(), 1);
    other.run(opened, |opened| assert!(bytes_of(&opened.take(), 0) == pattern(1, LEN)));
    sender.eventually_has_all_blocks();
    world.assert_no_early_free();
}

fn can_seal_future_writes() -> bool {
    // SAFETY: the name ends with a NUL, and the fd is this function's own.
    unsafe {
        let fd = libc::memfd_create(c"probe".as_ptr(), libc::MFD_ALLOW_SEALING);
        let sealed = libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_FUTURE_WRITE) == 0;
        libc::close(fd);
        sealed
    }
}

/// The ways in which this process has managed to change a read-only area.
fn ways_to_write(Area { start, len, .. }: &Area) -> Vec<&'static str> {
    let (at, writable) = (*start as *mut libc::c_void, libc::PROT_READ | libc::PROT_WRITE);
    let open = |path: &str| File::options().read(true).write(true).open(path).ok();
    let memory = open("/proc/self/mem");
    // SAFETY: the range is one mapping. A call that succeeds fails the test.
    let mut tries = unsafe {
        vec![
            ("mprotect", libc::mprotect(at, *len, writable) == 0),
            ("madvise", libc::madvise(at, *len, libc::MADV_REMOVE) == 0),
            ("mem", memory.is_some_and(|memory| memory.write_at(&[0], *start as u64).is_ok())),
        ]
    };
    // As good as the fd that it was sent, but only root may open it.
    if let Some(file) = open(&format!("/proc/self/map_files/{start:x}-{:x}", start + len)) {
        let (fd, punch) =
            (file.as_raw_fd(), libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE);
        // SAFETY: the kernel picks an unused address, and the fd is open.
        let (mapped, punched) = unsafe {
            let mapped = libc::mmap(std::ptr::null_mut(), *len, writable, libc::MAP_SHARED, fd, 0);
            (mapped != libc::MAP_FAILED, libc::fallocate(fd, punch, 0, 4096) == 0)
        };
        let (written, cut) = (file.write_at(&[0], 0).is_ok(), file.set_len(0).is_ok());
        tries.extend([("mmap", mapped), ("fallocate", punched), ("write", written), ("cut", cut)]);
    }
    tries.into_iter().filter(|(_, worked)| *worked).map(|(way, _)| way).collect()
}

fn an_importer_cannot_make_the_live_table_or_the_death_flag_writable() {
    if !can_seal_future_writes() {
        skip("the kernel lacks F_SEAL_FUTURE_WRITE");
    }
    let world = World::new();
    let (sender, receiver) = world.pair();
    let bytes = sender.send(Kind::Legacy, 1);
    receiver.open(&bytes, 1);

    receiver.run((), |()| {
        let theirs = areas().into_iter().filter(|area| !area.is_writable);
        let mut tried = Vec::from_iter(theirs.map(|area| (ways_to_write(&area), area.name)));
        tried.sort();
        assert_eq!(tried, [(vec![], "".into()), (vec![], "-live".into())]);
    });
    receiver.open(&bytes, 1);
}
