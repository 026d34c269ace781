//! The stories of `tests/programs`, which between them make every call.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::prefix::{compile, pkg_config, source, testkit};
use crate::run::{Outcome, Run};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = std::fs::read_dir(source("tests/programs")).unwrap().map(|it| it.unwrap().path());
    let stories = files.filter(|path| {
        let is_own_program = path.ends_with("copies.c") || path.ends_with("reload.c");
        path.extension().is_some_and(|it| it == "c" || it == "cpp") && !is_own_program
    });
    let cflags = pkg_config(&["--cflags", "cic"]);
    let objects = stories.chain(testkit()).map(|path| {
        let (compiler, standard) = match path.extension().unwrap().to_str() {
            Some("c") => ("cc", "-std=c11"),
            Some("cpp") => ("c++", "-std=c++11"),
            _ => return path,
        };
        let object = format!("{}.o", path.file_stem().unwrap().display());
        compile(compiler, &object, [path, "-c".into(), standard.into()], &cflags)
    });
    let options = ["-rdynamic", "-pthread", "-ldl"].map(String::from).to_vec();
    compile("c++", "stories", objects, &[pkg_config(&["--libs", "cic"]), options].concat())
});

fn story(name: &str) -> Run {
    Run::new(&*PROGRAM).arg(name)
}

fn under_valgrind(name: &str) -> String {
    let mut run = Run::new("valgrind");
    run.command.args(["--quiet", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
    run.command.args(["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]);
    run.arg(&*PROGRAM).arg(name).quietly()
}

macro_rules! stories {
    ($($name:ident,)*) => {$(
        #[test]
        fn $name() {
            story(stringify!($name)).quietly();
        }
    )*};
}

stories! {
    null_arguments_get_a_status,
    short_and_wrong_arguments_get_a_status,
    unmapping_twice_or_after_a_failure_is_harmless,
    every_kind_is_shared_and_taken_back,
    a_lease_outlasts_revocation_and_the_work_on_its_stream,
    the_cache_is_filled_ahead_and_emptied_on_demand,
    a_working_set_maps_ahead_and_lets_go,
    freed_memory_is_collected,
    a_buffer_outlasts_the_work_on_its_stream,
    keys_are_made_from_driver_handles,
    a_closed_registration_leaves_its_mapping_until_reclaim,
    a_share_arrives_after_its_stream_and_is_released_after_its_receiver,
    a_share_outlasts_queued_work_and_spares_a_capture,
    the_keys_of_a_share_end_with_it,
    unopened_copies_are_counted_and_cancelled,
    a_share_that_fails_releases_nothing,
    a_key_and_its_address_outlast_sleep,
    swaps_are_followed_whether_announced_or_not,
    no_call_writes_through_a_read_only_key,
    blocks_runs_and_pages_land_where_they_should,
    arrays_and_their_pages_are_copied_element_for_element,
    a_transfer_keeps_its_order_and_its_guard,
    a_post_waits_for_the_producer_and_tells_both_sides,
    a_queue_reports_its_tags_in_order,
    settings_apply_once_and_shutdown_is_final,
    the_driver_and_its_failures_are_described,
    a_forked_child_is_refused_and_harms_nothing,
    removing_a_callback_tells_whether_it_still_runs,
    a_stuck_loop_reaches_the_handlers_of_both_processes,
}

#[test]
fn a_plugin_logs_one_clean_line_even_after_a_failed_start() {
    assert_eq!(story("log_after_a_failed_start").quietly(), "taken 2 two lines %s\n");
}

const RELEASED: &str = "released\nreleased\nreleased\nreleased after the driver\n";

#[test]
fn destructors_release_handles_even_after_the_driver_has_gone() {
    assert_eq!(story("release_in_destructors").quietly(), RELEASED);
}

#[test]
fn valgrind_finds_nothing_in_a_share_with_transfers_and_signals() {
    under_valgrind("a_post_waits_for_the_producer_and_tells_both_sides");
}

#[test]
fn valgrind_finds_nothing_in_failed_calls() {
    under_valgrind("short_and_wrong_arguments_get_a_status");
}

#[test]
fn valgrind_finds_nothing_in_destructors() {
    assert_eq!(under_valgrind("release_in_destructors"), RELEASED);
}

#[test]
fn exit_with_copies_in_flight_is_silent_and_keeps_its_status() {
    for name in ["exit_with_copies_running", "exit_with_copies_stalled"] {
        let Outcome { status, out, err } = story(name).finish();
        assert_eq!((status.code(), &*out, &*err), (Some(3), "copying\n", ""), "{name}");
    }
}

#[test]
fn ctrl_c_with_copies_in_flight_is_silent() {
    let interrupt = |name| {
        story(name).finish_after(|child| {
            if child.stdout.as_mut().unwrap().read_exact(&mut [0; "copying\n".len()]).is_ok() {
                // SAFETY: the child has not been waited for, so the pid is still its own.
                unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
            }
        })
    };
    let handled = interrupt("exit_on_ctrl_c_with_copies_running");
    assert_eq!((handled.status.code(), &*handled.err), (Some(130), ""));
    let killed = interrupt("copy_until_killed");
    assert_eq!((killed.status.signal(), &*killed.err), (Some(libc::SIGINT), ""));
}

#[test]
fn implicit_initialisation_logs_to_standard_error_by_the_log_setting() {
    let log = |filter| {
        let run = story("start_and_stop").env("CUDA_IPC_CACHE_COLOUR", "blue");
        let Outcome { status, err, .. } = run.env("CUDA_IPC_CACHE_LOG", filter).finish();
        assert!(status.success(), "{err}");
        (err.matches("is not a setting").count(), err.matches("tearing down").count())
    };
    assert_eq!([log("off"), log(""), log("WARNING")], [(0, 0), (1, 0), (1, 0)]);
    assert_eq!([log("debug"), log("error, cuda-ipc-cache::cleanup=debug")], [(1, 1), (0, 1)]);
}

#[test]
fn a_log_callback_takes_the_place_of_standard_error_until_it_is_removed() {
    let run = || story("start_and_stop_with_a_log_callback").env("CUDA_IPC_CACHE_COLOUR", "blue");
    let out = run().quietly();
    assert!(
        out.starts_with("taken 2 \"CUDA_IPC_CACHE_COLOUR\"") && out.lines().count() == 1,
        "{out}"
    );
    assert!(run().env("CUDA_IPC_CACHE_LOG", "debug").quietly().contains("taken 4 tearing down\n"));

    let removed = story("start_with_a_log_setting_and_take_the_callback_back").finish();
    assert!(removed.status.success() && removed.err.contains("tearing down"), "{removed:?}");
}

#[test]
fn exit_does_not_call_a_log_callback_whose_object_is_gone() {
    for name in
        ["log_to_an_object_made_on_first_use", "log_from_a_destructor_that_outlives_the_logger"]
    {
        let outcome = story(name).env("CUDA_IPC_CACHE_LOG", "debug").finish();
        assert!(outcome.status.success() && outcome.err.contains("tearing down"), "{outcome:?}");
    }
}
