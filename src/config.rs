//! Settings, from code or from the environment.

use std::ffi::{CStr, OsString, c_void};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::List;
use crate::{Error, Kind, Result};

const PREFIX: &str = "CUDA_IPC_CACHE_";
const NOT_ABSOLUTE: &str =
    "expected an absolute path, such as /run/cic; the library does not expand ~ or $NAME";

/// The process-wide settings.
///
/// Without a call to [`init`](crate::init), the first use reads them from the environment, where
/// each has the name `CUDA_IPC_CACHE_<NAME>`. [`Duration::MAX`] means no limit.
///
/// ```
/// # use cuda_ipc_cache::Config;
/// let mut config = Config::default();
/// config.set("max_bytes", "2 GiB")?;
/// assert_eq!(config.limits.max_bytes, 2 << 30);
/// # Ok::<(), cuda_ipc_cache::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The driver to use. Default: `libcuda.so.1`.
    pub driver: DriverSource,
    /// The log filter of the command and the C library. Rust and Python programs bring their own
    /// logger. Default: `warn`.
    pub log: String,
    /// The limits of the global cache.
    pub limits: Limits,
    /// The absolute path of a directory to listen in as well, for peers in other network
    /// namespaces. Default: none.
    pub socket_dir: Option<PathBuf>,
    /// Whether processes of other users may map this process's keys. Default: no.
    pub allow_other_users: bool,
    /// How long to wait for a peer's answer. Default: 10 s.
    pub peer_timeout: Duration,
    /// How long teardown may take. Default: 5 s.
    pub exit_timeout: Duration,
    /// The age at which the watchdog warns of an operation. Default: 60 s.
    pub hang_soft: Duration,
    /// The age at which the watchdog gives up on an operation. Default: 300 s.
    pub hang_hard: Duration,
    /// What the watchdog does when it gives up. Default: [`HangAction::Fail`].
    pub hang_action: HangAction,
}

/// What a cache may keep idle. Leased mappings count, but are never closed to meet a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Entries over all peers; 0 keeps nothing idle. Default: 262,144, which is above the tensors of
    /// the largest models.
    pub max_regions: usize,
    /// Bytes of the allocations mapped, each counted once. Default: no limit.
    pub max_bytes: u64,
    /// How long an idle mapping of an unwatched key stays open. Default: 30 s.
    pub unwatched_idle: Duration,
}

/// What the watchdog does at [`Config::hang_hard`], after it has failed the waiters and told the peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HangAction {
    /// Nothing more.
    Fail,
    /// Ends the process with status 137. Also does so when a connected peer reports a hang.
    Exit,
}

/// Where the driver's functions come from.
#[derive(Clone, Debug)]
pub struct DriverSource(pub(crate) Source);

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Library(OsString),
    Linked(fn(&CStr) -> *const c_void),
}

impl DriverSource {
    /// A shared library, by name or path.
    pub fn library(name: impl Into<OsString>) -> Self {
        Self(Source::Library(name.into()))
    }

    /// A driver that is part of this program, such as the simulator.
    ///
    /// # Safety
    /// For each name, `resolve` must return null or a function that has the signature and the
    /// behaviour of the CUDA driver's export of that name.
    pub unsafe fn linked(resolve: fn(&CStr) -> *const c_void) -> Self {
        Self(Source::Linked(resolve))
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_regions: 262_144, max_bytes: u64::MAX, unwatched_idle: Duration::from_secs(30) }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            driver: DriverSource::library("libcuda.so.1"),
            log: "warn".into(),
            limits: Limits::default(),
            socket_dir: None,
            allow_other_users: false,
            peer_timeout: Duration::from_secs(10),
            exit_timeout: Duration::from_secs(5),
            hang_soft: Duration::from_secs(60),
            hang_hard: Duration::from_secs(300),
            hang_action: HangAction::Fail,
        }
    }
}

impl Config {
    /// The names that [`Config::set`] takes.
    pub const NAMES: [&str; 12] = [
        "DRIVER",
        "LOG",
        "MAX_REGIONS",
        "MAX_BYTES",
        "UNWATCHED_IDLE",
        "SOCKET_DIR",
        "ALLOW_OTHER_USERS",
        "PEER_TIMEOUT",
        "EXIT_TIMEOUT",
        "HANG_SOFT",
        "HANG_HARD",
        "HANG_ACTION",
    ];

    /// The defaults, changed by each `CUDA_IPC_CACHE_<NAME>` variable that is set and not empty.
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default();
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            let Some(short) = name.strip_prefix(PREFIX) else { continue };
            if !Self::NAMES.contains(&short) {
                // Orchestrators make variables from service names, so this cannot be an error.
                log::warn!("{name:?} is not a setting; the settings are {}", List(&Self::NAMES));
                continue;
            }
            let text = value
                .to_str()
                .ok_or_else(|| invalid(&name, &value.to_string_lossy(), "it is not UTF-8"))?;
            if !text.trim().is_empty() {
                config.set(&name, text)?;
            }
        }
        Ok(config)
    }

    /// Changes one setting from text, as people type it: `2GiB`, `2 gb`, `500ms`, `inf`, `Yes`.
    /// The name may be in either case, with or without the `CUDA_IPC_CACHE_` prefix.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let upper = name.trim().to_ascii_uppercase().replace('-', "_");
        // `docker --env-file` leaves quotes in the value.
        let text = value.trim().trim_matches(['"', '\'']).trim();
        self.parse_into(upper.strip_prefix(PREFIX).unwrap_or(&upper), text)
            .map_err(|reason| invalid(name, value, &reason))
    }

    fn parse_into(&mut self, name: &str, text: &str) -> Result<(), String> {
        match name {
            "DRIVER" if text.is_empty() => return Err("expected a library's name or path".into()),
            "DRIVER" => self.driver = DriverSource::library(text),
            "LOG" => self.log = log_filter(text)?,
            "MAX_REGIONS" => self.limits.max_regions = amount(text, "16384 or 16k")? as usize,
            "MAX_BYTES" => self.limits.max_bytes = amount(text, "2GiB or 500 MB")?,
            "UNWATCHED_IDLE" => self.limits.unwatched_idle = duration(text)?,
            "SOCKET_DIR" if text.is_empty() => self.socket_dir = None,
            "SOCKET_DIR" if Path::new(text).is_relative() => return Err(NOT_ABSOLUTE.into()),
            "SOCKET_DIR" => self.socket_dir = Some(text.into()),
            "ALLOW_OTHER_USERS" => self.allow_other_users = switch(text)?,
            "PEER_TIMEOUT" => self.peer_timeout = positive(text)?,
            "EXIT_TIMEOUT" => self.exit_timeout = positive(text)?,
            "HANG_SOFT" => self.hang_soft = positive(text)?,
            "HANG_HARD" => self.hang_hard = positive(text)?,
            "HANG_ACTION" => {
                self.hang_action = match text.to_ascii_lowercase().as_str() {
                    "fail" => HangAction::Fail,
                    "exit" => HangAction::Exit,
                    _ => return Err("expected fail or exit".into()),
                }
            }
            _ => return Err(format!("the settings are {}", List(&Self::NAMES))),
        }
        Ok(())
    }
}

fn invalid(name: &str, value: &str, reason: &str) -> Error {
    Error::InvalidSetting { name: name.into(), value: value.into(), reason: reason.into() }
}

pub(crate) fn invalid_socket_dir(path: &Path, reason: &str) -> Error {
    invalid("CUDA_IPC_CACHE_SOCKET_DIR", &path.to_string_lossy(), reason)
}

/// For a path that did not come through [`Config::set`].
pub(crate) fn check_socket_dir(path: &Path) -> Result<()> {
    if path.is_absolute() { Ok(()) } else { Err(invalid_socket_dir(path, NOT_ABSOLUTE)) }
}

fn is_unlimited(text: &str) -> bool {
    ["inf", "infinite", "infinity", "unlimited", "never"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
}

fn amount(text: &str, example: &str) -> Result<u64, String> {
    if is_unlimited(text) {
        return Ok(u64::MAX);
    }
    parse_size::parse_size(text)
        .map_err(|_| format!("expected an amount such as {example}, with no comma, or inf"))
}

fn duration(text: &str) -> Result<Duration, String> {
    if is_unlimited(text) {
        return Ok(Duration::MAX);
    }
    // In lower case, because to the parser `5M` is five months.
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| "expected a time with its unit, such as 500ms, 10s or 2min, or inf".into())
}

fn positive(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => Err("it must be above zero; for no limit, use inf".into()),
        time => Ok(time),
    }
}

/// A logger takes any word that is not a level for a module's name, so a misspelt level would
/// silence the library. Such words are refused here.
fn log_filter(text: &str) -> Result<String, String> {
    let text = text.to_ascii_lowercase().replace("warning", "warn").replace('-', "_");
    let is_valid = |item: &str| {
        let level = item.split_once('=').map_or(item, |(_module, level)| level);
        level.parse::<log::LevelFilter>().is_ok()
            || level == item && item.starts_with(env!("CARGO_CRATE_NAME"))
    };
    if !text.split(',').map(str::trim).all(is_valid) {
        return Err("expected off, error, warn, info, debug or trace, or module=level".into());
    }
    Ok(text)
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "y" | "yes" | "true" | "on" => Ok(true),
        "0" | "n" | "no" | "false" | "off" => Ok(false),
        _ => Err("expected yes or no".into()),
    }
}

impl std::str::FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{text:?} is not a kind of memory; the kinds are {}",
                List(&Self::ALL)
            ))
        })
    }
}
