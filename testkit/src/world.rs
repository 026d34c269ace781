//! The machine that a test's processes share.

use std::path::Path;
use std::sync::OnceLock;

use cuda_ipc_cache::{Error, Kind, SharedBuffer};
use tempfile::TempDir;

use crate::sim::{self, Machine};
use crate::{PATIENCE, Process, Spawn, skip};

/// Whether `CIC_TEST_DRIVER` asks for the real driver.
pub fn is_real() -> bool {
    match std::env::var("CIC_TEST_DRIVER").unwrap_or_default().to_lowercase().as_str() {
        "" | "sim" | "simulator" => false,
        "real" => true,
        other => panic!("CIC_TEST_DRIVER={other:?} is neither real nor sim"),
    }
}

/// Says which driver figures and results come from.
pub fn driver_label() -> String {
    if is_real() { real().label.clone() } else { "the simulator (not a GPU)".into() }
}

struct Abilities {
    label: String,
    gpus: usize,
    kinds: Vec<Kind>,
}

fn real() -> &'static Abilities {
    static REAL: OnceLock<Abilities> = OnceLock::new();
    REAL.get_or_init(|| {
        // Each kind has a process of its own, so that a crash costs only that kind's tests.
        let world = World::on_real_driver();
        let probes = Kind::ALL.map(|kind| (kind, world.spawn(kind.name())));
        let (mut label, gpus) = probes[0].1.run((), |()| {
            let info = cuda_ipc_cache::driver_info().unwrap_or_else(|error| panic!("{error}"));
            let (gpus, name) = (info.devices.len(), &info.devices[0].name);
            (format!("real, version {}, {gpus} x {name}", info.version), gpus)
        });
        let has =
            |kind| !matches!(SharedBuffer::with_kind(kind, 0, 1), Err(Error::Unsupported { .. }));
        let mut kinds = Vec::new();
        for (kind, asked) in probes.each_ref().map(|(kind, it)| (*kind, it.start(*kind, has))) {
            match asked.outcome_within(PATIENCE) {
                Ok(has) => kinds.extend(has.then_some(kind)),
                Err(_) => label += &format!("; A {kind} BUFFER CRASHES OR HANGS"),
            }
        }
        Abilities { label, gpus, kinds }
    })
}

pub fn need_kind(kind: Kind) {
    if is_real() && !real().kinds.contains(&kind) {
        skip(format!("the driver has no {kind} memory"));
    }
}

/// One test's machine. When it is dropped, any misuse that the simulator has seen fails the test.
pub struct World {
    pub(crate) machine: Option<Machine>,
    dir: TempDir,
}

impl World {
    /// A machine with whichever driver is under test.
    #[allow(clippy::new_without_default, reason = "it makes files, and is never a default")]
    pub fn new() -> Self {
        Self::with(&sim::Config::default())
    }

    /// Like [`World::new`], with settings that apply if the driver is the simulator.
    pub fn with(config: &sim::Config) -> Self {
        if is_real() { Self::on_real_driver() } else { Self::on_simulator(config) }
    }

    /// The real driver, whichever is under test.
    pub fn on_real_driver() -> Self {
        use std::os::unix::fs::PermissionsExt;
        let dir = tempfile::TempDir::with_prefix("cic-test-").expect("a temporary directory");
        // Other users must get in, whatever the umask.
        std::fs::set_permissions(&dir, std::fs::Permissions::from_mode(0o755)).unwrap();
        Self { machine: None, dir }
    }

    /// The simulator, whichever driver is under test.
    pub fn on_simulator(config: &sim::Config) -> Self {
        let mut world = Self::on_real_driver();
        let library = sim::built_library().expect("the simulator is built");
        sim::install(library, world.dir().join("lib")).expect("the simulator is installed");
        world.machine = Some(Machine::new(config).expect("a simulated machine"));
        world
    }

    /// For a test that only the simulator can play.
    pub fn simulated(config: &sim::Config) -> Self {
        let world = Self::with(config);
        world.machine();
        world
    }

    /// The simulated machine. Skips the test on the real driver.
    pub fn machine(&self) -> &Machine {
        self.machine.as_ref().unwrap_or_else(|| skip("it needs the simulator's controls"))
    }

    /// Skips the test unless there are `count` GPUs. The simulator has four by default.
    pub fn need_gpus(&self, count: usize) {
        if self.machine.is_none() && real().gpus < count {
            skip(format!("it needs {count} GPUs"));
        }
    }

    /// The kinds that the driver under test has.
    pub fn kinds(&self) -> Vec<Kind> {
        if self.machine.is_none() { real().kinds.clone() } else { Kind::ALL.into() }
    }

    /// A directory that goes with the world.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Starts a process with default settings.
    pub fn spawn(&self, name: &str) -> Process {
        self.process(name).spawn()
    }

    /// Starts an exporter and an importer.
    pub fn pair(&self) -> (Process, Process) {
        (self.spawn("exporter"), self.spawn("importer"))
    }

    /// Begins to describe a process.
    pub fn process(&self, name: &str) -> Spawn<'_> {
        Spawn::new(self, name)
    }

    /// Checks that no exporter freed legacy or pool memory while an importer had it open.
    #[track_caller]
    pub fn assert_no_early_free(&self) {
        if let Some(machine) = &self.machine {
            assert_eq!(machine.early_frees(), [""; 0]);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if let Some(machine) = self.machine.as_ref().filter(|_| !std::thread::panicking()) {
            assert_eq!(machine.violations(), [""; 0], "the simulator saw misuse");
        }
    }
}
