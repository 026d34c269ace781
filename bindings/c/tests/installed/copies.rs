//! The stories of `tests/programs/copies.c`: a static copy of the library and two shared ones.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::prefix::{PREFIX, SCRATCH, compile, pkg_config, source, testkit};
use crate::run::Run;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    std::fs::copy(PREFIX.join("lib/libcic.so"), SCRATCH.join("second-libcic.so")).unwrap();
    let sources =
        ["story.c", "valgrind.c", "copies.c"].map(|name| source("tests/programs").join(name));
    let options =
        ["-std=c11", "-rdynamic", "-Wl,--exclude-libs,ALL,--gc-sections"].map(String::from);
    let flags = [pkg_config(&["--cflags", "--libs", "cic-static"]), options.to_vec()].concat();
    compile("cc", "copies", sources.iter().chain(&testkit()), &flags)
});

fn story(name: &str, settings: &str) -> Run {
    Run::new(&*PROGRAM)
        .arg(name)
        .env("COPY1", PREFIX.join("lib/libcic.so"))
        .env("COPY2", SCRATCH.join("second-libcic.so"))
        .env("CUDA_SIM_CONFIG", settings)
}

#[test]
fn a_lease_holds_whatever_another_copy_closes() {
    for (first, settings) in
        [("0", "one_close_unmaps_all"), ("1", ""), ("2", "one_close_unmaps_all")]
    {
        story("a_lease_holds_whatever_another_copy_closes", settings).env("FIRST", first).quietly();
    }
}

#[test]
fn copies_start_at_once_and_take_turns() {
    story("copies_start_at_once_and_take_turns", "one_close_unmaps_all").quietly();
}

#[test]
fn a_stale_mapping_of_one_copy_never_gives_another_old_memory() {
    for settings in
        ["", "stale_open_gives_old_memory", "stale_open_gives_old_memory,identical_handles"]
    {
        story("a_stale_mapping_of_one_copy_never_gives_another_old_memory", settings).quietly();
        story("an_idle_stale_mapping_of_one_copy_is_closed_for_another", settings).quietly();
        story("a_key_of_one_copy_never_shows_memory_that_another_had_exported", settings).quietly();
    }
}

#[test]
fn two_copies_export_one_allocation() {
    story("two_copies_export_one_allocation", "one_close_unmaps_all").quietly();
}

#[test]
fn one_copy_makes_room_for_another() {
    story("one_copy_makes_room_for_another", "").quietly();
}

#[test]
fn one_copy_maps_what_another_has_registered() {
    story("one_copy_maps_what_another_has_registered", "").quietly();
}
