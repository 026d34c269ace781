//! Settings as people type them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::Duration;

use cuda_ipc_cache::{Config, ErrorKind, HangAction, RegionCache};

#[track_caller]
fn with(name: &str, value: &str) -> Config {
    let mut config = Config::default();
    config.set(name, value).unwrap();
    config
}

/// The message. A refused value changes nothing.
#[track_caller]
fn refusal(name: &str, value: &str) -> String {
    let mut config = Config::default();
    let Err(error) = config.set(name, value) else { panic!("{name}={value:?} gave {config:?}") };
    assert_eq!(error.kind(), ErrorKind::InvalidSetting);
    assert_eq!(format!("{config:?}"), format!("{:?}", Config::default()));
    error.to_string()
}

#[test]
fn the_defaults_are_those_documented() {
    let Config { limits, socket_dir, allow_other_users, hang_action, .. } = Config::default();
    assert_eq!((limits.max_regions, limits.max_bytes), (262_144, u64::MAX));
    assert_eq!((socket_dir, allow_other_users, hang_action), (None, false, HangAction::Fail));
    let Config { peer_timeout, exit_timeout, hang_soft, hang_hard, .. } = Config::default();
    let times = [limits.unwatched_idle, peer_timeout, exit_timeout, hang_soft, hang_hard];
    assert_eq!(times, [30, 10, 5, 60, 300].map(Duration::from_secs));
}

#[test]
fn each_name_sets_its_own_field() {
    let mut config = Config::default();
    let values =
        ["my.so", "debug", "1", "2", "3s", "/run/x", "yes", "4s", "5s", "6s", "7s", "Exit"];
    for (name, value) in Config::NAMES.into_iter().zip(values) {
        config.set(name, value).unwrap();
    }
    assert!(format!("{:?}", config.driver).contains("my.so"));
    assert_eq!((&*config.log, config.socket_dir), ("debug", Some("/run/x".into())));
    assert_eq!((config.limits.max_regions, config.limits.max_bytes), (1, 2));
    assert_eq!((config.allow_other_users, config.hang_action), (true, HangAction::Exit));
    let Config { limits, peer_timeout, exit_timeout, hang_soft, hang_hard, .. } = config;
    let times = [limits.unwatched_idle, peer_timeout, exit_timeout, hang_soft, hang_hard];
    assert_eq!(times, [3, 4, 5, 6, 7].map(Duration::from_secs));
}

#[test]
fn a_name_may_have_any_case_dashes_and_the_prefix() {
    for name in ["max_bytes", "Max-Bytes", " CUDA_IPC_CACHE_MAX_BYTES ", "cuda_ipc_cache_max_bytes"]
    {
        assert_eq!(with(name, "5").limits.max_bytes, 5);
    }
    assert!(refusal("max_byte", "5").contains("MAX_BYTES"));
}

#[test]
fn amounts_are_taken_as_typed() {
    for (text, amount) in [
        ("0", 0),
        ("2GiB", 2 << 30),
        ("2Gi", 2 << 30),
        ("2 gb", 2_000_000_000),
        ("1.5 MiB", 3 << 19),
        (" \"16k\"\r\n", 16_000),
        ("1_000", 1000),
        ("1e9", 1_000_000_000),
        ("inf", u64::MAX),
        ("Unlimited", u64::MAX),
    ] {
        assert_eq!(with("MAX_BYTES", text).limits.max_bytes, amount, "{text:?}");
        assert_eq!(with("MAX_REGIONS", text).limits.max_regions as u64, amount, "{text:?}");
    }
    for text in ["", "-1", "1,5GB", "2 gigs", "50%", "lots", "99999999999 TiB"] {
        assert!(refusal("MAX_BYTES", text).contains("such as 2GiB"));
    }
}

#[test]
fn times_are_taken_as_typed() {
    for (text, millis) in [
        ("500ms", 500),
        ("10 s", 10_000),
        ("1.5s", 1500),
        ("'2 minutes'", 120_000),
        ("1m30s", 90_000),
        ("5M", 300_000),
    ] {
        assert_eq!(with("PEER_TIMEOUT", text).peer_timeout.as_millis(), millis, "{text:?}");
    }
    assert_eq!(with("HANG_HARD", "INF").hang_hard, Duration::MAX);
    for text in ["", "30", "-1s", "1,5s", "soon"] {
        assert!(refusal("PEER_TIMEOUT", text).contains("with its unit"));
    }
}

#[test]
fn only_the_idle_time_may_be_zero() {
    for zero in ["0", "0s"] {
        assert_eq!(with("UNWATCHED_IDLE", zero).limits.unwatched_idle, Duration::ZERO);
        for name in ["PEER_TIMEOUT", "EXIT_TIMEOUT", "HANG_SOFT", "HANG_HARD"] {
            assert!(refusal(name, zero).contains("for no limit, use inf"));
        }
    }
}

#[test]
fn switches_and_choices_are_taken_as_typed() {
    let allows = |text| with("ALLOW_OTHER_USERS", text).allow_other_users;
    assert_eq!(["Yes", "1", "TRUE", "on", "y"].map(allows), [true; 5]);
    assert_eq!(["No", "0", "False", "OFF", "n"].map(allows), [false; 5]);
    assert!(refusal("ALLOW_OTHER_USERS", "maybe").contains("yes or no"));
    assert!(refusal("HANG_ACTION", "abort").contains("fail or exit"));
    assert!(refusal("DRIVER", " ").contains("name or path"));
}

#[test]
fn the_socket_directory_must_be_absolute() {
    for path in ["~/sock", "$HOME/s", "sockets"] {
        assert!(refusal("SOCKET_DIR", path).contains("an absolute path"));
        let mut config = Config::default();
        config.socket_dir = Some(path.into());
        let surveyed = cuda_ipc_cache::processes(Some(path.as_ref()), Duration::ZERO).map(drop);
        for error in [cuda_ipc_cache::init(config), surveyed].map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::InvalidSetting);
            assert!(error.to_string().contains("an absolute path"), "{error}");
        }
    }
}

#[test]
fn a_refused_name_or_value_is_shown_as_harmless_text() {
    for (name, value) in [("MAX_BYTES", "\x1b[2J\n"), ("\x1b[2J\n", "1")] {
        let message = refusal(name, value);
        assert!(message.contains("[2J") && !message.contains(char::is_control), "{message:?}");
    }
}

/// Runs the calling test again with these variables. True in that second run.
fn is_rerun_with(variables: &[(&str, &[u8])]) -> bool {
    const RERUN: &str = "CIC_TEST_RERUN";
    if std::env::var_os(RERUN).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(RERUN, "1");
    for (name, value) in variables {
        command.env(format!("CUDA_IPC_CACHE_{name}"), OsStr::from_bytes(value));
    }
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
    false
}

#[test]
fn the_environment_is_read_and_empty_or_unknown_variables_are_passed_over() {
    if is_rerun_with(&[("MAX_BYTES", b"2 GiB"), ("PEER_TIMEOUT", b" "), ("SERVICE_PORT", b"80")]) {
        let config = Config::from_env().unwrap();
        assert_eq!((config.limits.max_bytes, config.peer_timeout.as_secs()), (2 << 30, 10));
    }
}

#[test]
fn a_bad_variable_fails_the_first_use_and_is_named() {
    if is_rerun_with(&[("MAX_REGIONS", b"many")]) {
        let message = RegionCache::global().unwrap_err().to_string();
        assert!(message.starts_with("CUDA_IPC_CACHE_MAX_REGIONS=\"many\""), "{message}");
        assert!(!cuda_ipc_cache::is_initialized());
    }
}

#[test]
fn a_variable_that_is_not_utf8_is_named() {
    if is_rerun_with(&[("SOCKET_DIR", b"/run/\xff")]) {
        let message = Config::from_env().unwrap_err().to_string();
        assert!(message.contains("SOCKET_DIR") && message.contains("UTF-8"), "{message}");
    }
}
