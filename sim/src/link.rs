//! This process's place on a machine, which exists before `cuInit` and after teardown.

use std::fmt::Display;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::machine::layout;
use crate::machine::shared::Shared;
use crate::{Config, Controls, Error};

pub const MACHINE_VARIABLE: &str = "CUDA_SIM_MACHINE";
pub const PROCESS_VARIABLE: &str = "CUDA_SIM_PROCESS";

pub struct Link {
    pub shared: Arc<Shared>,
    pub config: Config,
    pub controls: Controls,
}

static LINK: OnceLock<Result<Link, Error>> = OnceLock::new();

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn default_dir() -> Result<PathBuf, Error> {
    // SAFETY: the call has no preconditions.
    let user = unsafe { libc::geteuid() };
    let dir = std::env::temp_dir().join(format!("cuda-sim-user{user}-{:x}", layout::VERSION));
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir).map_err(Error::at(&dir))?;
    Ok(dir)
}

impl Link {
    fn new(shared: Arc<Shared>, name: Option<&str>) -> Result<Self, Error> {
        let mut config = shared.config()?;
        config.apply(&variable("CUDA_SIM_CONFIG").unwrap_or_default())?;
        let controls = match name {
            Some(name) => Controls::named(shared.clone(), name)?,
            None => Controls::private(shared.clone())?,
        };
        controls.apply(&variable("CUDA_SIM_CONTROLS").unwrap_or_default())?;
        Ok(Self { shared, config, controls })
    }

    fn from_environment() -> Result<Self, Error> {
        let dir = variable(MACHINE_VARIABLE).map_or_else(default_dir, |dir| Ok(dir.into()))?;
        Self::new(Arc::new(Shared::open(&dir)?), variable(PROCESS_VARIABLE).as_deref())
    }

    /// A result code cannot carry the reason for a failure, so that is printed, once.
    pub fn get() -> Result<&'static Self, &'static Error> {
        LINK.get_or_init(|| {
            Self::from_environment().inspect_err(|error| eprintln!("CUDA simulator: {error}"))
        })
        .as_ref()
    }

    pub fn expect() -> &'static Self {
        Self::get().unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn join(shared: Arc<Shared>, name: &str) -> Result<&'static Self, Error> {
        LINK.set(Ok(Self::new(shared, Some(name))?)).or(Err(Error::AlreadyJoined))?;
        Ok(Self::expect())
    }

    pub fn violation(&self, what: impl Display) {
        self.shared.state.violations.push(&format!("{}: {what}", self.controls.name()));
    }

    pub fn early_free(&self, what: impl Display) {
        self.shared.state.early_frees.push(&format!("{}: {what}", self.controls.name()));
    }
}
