"""A test's machine, and the processes on it. Their objects are driven from the test."""

import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

import pytest

from driver import IS_REAL

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
PATIENCE = 120
# Time for something to finish, if it wrongly could.
MOMENT_MS = 20
KINDS = ["legacy", "vmm_fd", "vmm_fabric", "pool_fd", "pool_fabric"]
KINDS_BY_FD = ["legacy", "vmm_fd", "pool_fd"]

# UCX gets no network device but loopback, and NIXL no listener, etcd or telemetry.
CONFINED = {
    "UCX_NET_DEVICES": "lo",
    "UCX_VFS_ENABLE": "n",
    # UCX's hooks do not see these allocations, and it would take them for host memory.
    "UCX_MEMTYPE_CACHE": "n",
    "NIXL_CONFIG_FILE": os.devnull,
    "NIXL_TELEMETRY_ENABLE": "n",
    "NIXL_LOG_LEVEL": "WARN",
}


def link_simulator(built, directory):
    """A folder in which the simulator has the names that UCX loads."""
    directory.mkdir(exist_ok=True)
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"]:
        (directory / name).symlink_to(built / "libcuda_ipc_cache_sim.so")
    return directory


def mappings(process, kind, own=1):
    """The allocations that it has open, if it has `own` of that kind itself."""
    if kind == "vmm_fd":
        return process.count("reservations") - own
    return process.count("legacy_mappings" if kind == "legacy" else "imported_pool_pointers")


class RemoteError(Exception):
    """Its text begins with the name of the exception that the process raised."""


def fails(name):
    return pytest.raises(RemoteError, match=f"^{name}")


class Proxy:
    """An object of node.py, in another process."""

    def __init__(self, process, number):
        self.process, self.number = process, number

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.send(method, *arguments, **options)
            return self.process.answer()

        return call

    def send(self, method, *arguments, **options):
        self.process.pipe.send((self.number, method, arguments, options))


class Process(Proxy):
    def __init__(self, name, launcher, environment, directory):
        super().__init__(self, 0)
        self.pipe, theirs = Pipe()
        self.log = directory / f"{name}.log"
        with theirs, self.log.open("w") as log:
            self.child = subprocess.Popen(
                [*launcher, sys.executable, HERE / "node.py", str(theirs.fileno())],
                env=environment | {"CUDA_SIM_PROCESS": name},
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )

    def answer(self):
        assert self.pipe.poll(PATIENCE), f"{self.log.stem} does not answer"
        sort, value = self.pipe.recv()
        if sort == "skip":
            pytest.skip(value)
        if sort == "error":
            raise RemoteError(value)
        return Proxy(self, value) if sort == "object" else value

    def output(self):
        return self.log.read_text()

    def stop(self):
        self.child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.child.pid, os.WSTOPPED)

    def resume(self):
        self.child.send_signal(signal.SIGCONT)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def ending(self):
        return self.child.wait(PATIENCE), self.output()


class World:
    def __init__(self, directory, simulator, launcher=()):
        self.directory, self.launcher, self.processes = directory, launcher, []
        ours = ("NIXL_", "UCX_", "OMPI_", "CUDA_SIM_", "CUDA_IPC_CACHE_")
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        self.environment = inherited | CONFINED
        if not IS_REAL:
            search = filter(None, [str(simulator), os.environ.get("LD_LIBRARY_PATH")])
            self.environment["LD_LIBRARY_PATH"] = ":".join(search)
            self.environment["CUDA_SIM_MACHINE"] = str(directory / "machine")
            self.environment.pop("CUDA_VISIBLE_DEVICES", None)

    def spawn(self, name, variables=None, **settings):
        """`settings` are the library's, such as PEER_TIMEOUT."""
        settings = {f"CUDA_IPC_CACHE_{name}": text for name, text in settings.items()}
        environment = self.environment | settings | (variables or {})
        self.processes.append(Process(name, self.launcher, environment, self.directory))
        return self.processes[-1]

    def agent(self, name, **settings):
        """An agent with this back end alone, in a process of its own."""
        return self.spawn(name, **settings).agent(name)

    def run(self, *arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def end(self):
        for process in self.processes:
            process.kill()
            print(f"--- {process.log.stem}, status {process.child.returncode}\n{process.output()}")
        if not IS_REAL:
            misuse = self.run("-S", HERE / "driver.py")
            assert (misuse.returncode, misuse.stdout + misuse.stderr) == (0, "")


def pair(world, kind="legacy", **settings):
    """An exporter and an importer that has its metadata, each with a MiB registered."""
    processes = world.spawn("exporter"), world.spawn("importer", **settings)
    exporter, importer = processes[0].agent("exporter"), processes[1].agent("importer")
    theirs, ours = exporter.share(kind), importer.share(kind)
    importer.load(exporter.metadata())
    return exporter, theirs, importer, ours
