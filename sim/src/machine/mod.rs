//! A machine: a directory whose processes share GPUs.

mod handles;
pub(crate) mod layout;
pub(crate) mod shared;
pub(crate) mod store;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use self::shared::Shared;
use crate::link::{self, Link};
use crate::{Config, Controls, Error};

/// A view of a machine, from a process that need not use its GPUs.
#[derive(Clone)]
pub struct Machine {
    shared: Arc<Shared>,
    _temporary: Option<Arc<TempDir>>,
}

impl Machine {
    /// Makes a machine in a temporary directory, which goes with the last clone of this value.
    /// Processes of any user may join it.
    pub fn new(config: &Config) -> Result<Self, Error> {
        let dir = TempDir::with_prefix("cuda-sim-").map_err(Error::at(&std::env::temp_dir()))?;
        std::fs::set_permissions(&dir, Permissions::from_mode(0o755))
            .map_err(Error::at(dir.path()))?;
        let machine =
            Self { shared: Arc::new(Shared::open(dir.path())?), _temporary: Some(Arc::new(dir)) };
        machine.configure(config)?;
        Ok(machine)
    }

    /// Opens the machine in `dir`, or makes one there with the default settings.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self { shared: Arc::new(Shared::open(dir.as_ref())?), _temporary: None })
    }

    /// The machine that this process is on.
    ///
    /// # Panics
    /// If the environment names a machine or setting that cannot be used.
    pub fn current() -> Self {
        Self { shared: Link::expect().shared.clone(), _temporary: None }
    }

    /// Replaces the settings, for processes that start afterwards.
    pub fn configure(&self, config: &Config) -> Result<(), Error> {
        let text = config.to_string();
        text.parse::<Config>()?;
        let (draft, path) = (self.dir().join("config.new"), self.dir().join("config"));
        std::fs::write(&draft, text)
            .and_then(|()| std::fs::set_permissions(&draft, Permissions::from_mode(0o644)))
            .and_then(|()| std::fs::rename(&draft, &path))
            .map_err(Error::at(&path))
    }

    /// The value for `CUDA_SIM_MACHINE`.
    pub fn dir(&self) -> &Path {
        &self.shared.dir
    }

    /// Makes `command` start its process on this machine, under `name`.
    pub fn attach<'a>(&self, command: &'a mut Command, name: &str) -> &'a mut Command {
        command.env(link::MACHINE_VARIABLE, self.dir()).env(link::PROCESS_VARIABLE, name)
    }

    /// Puts the calling process on this machine under `name`, whatever the environment names.
    pub fn join(&self, name: &str) -> Result<Controls, Error> {
        Link::join(self.shared.clone(), name).map(|link| link.controls.clone())
    }

    /// The controls of the process called `name`, whether it has yet to start, runs or has ended.
    ///
    /// # Panics
    /// After 16,384 different names.
    pub fn process(&self, name: &str) -> Controls {
        Controls::named(self.shared.clone(), name).unwrap_or_else(|error| panic!("{error}"))
    }

    /// The UUID of a GPU, by its number on the machine.
    pub fn gpu_uuid(&self, gpu: usize) -> [u8; 16] {
        self.shared.gpu_uuid(gpu)
    }

    /// Bytes on all GPUs that a living process or an open fd keeps, in whole 2 MiB pages.
    pub fn memory_in_use(&self) -> u64 {
        self.shared.memory_in_use().iter().sum()
    }

    /// The latest 1,024 misuses of the driver, each as `process: what happened`.
    pub fn violations(&self) -> Vec<String> {
        self.shared.state.violations.lines()
    }

    /// The latest 1,024 times that an exporter freed legacy or pool memory that an importer had open.
    pub fn early_frees(&self) -> Vec<String> {
        self.shared.state.early_frees.lines()
    }

    /// Forgets the violations and early frees so far.
    pub fn clear_violations(&self) {
        self.shared.state.violations.clear();
        self.shared.state.early_frees.clear();
    }
}
