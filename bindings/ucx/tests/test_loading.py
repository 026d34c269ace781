"""Turning the transport on, and the cases in which it stays off."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from conftest import COMMAND, package
from driver import IS_REAL, MIB
from world import HERE, PATIENCE, ROOT

# Stands for a UCX of another version or layout, and passes all else on to the real one.
OTHER_UCX = """
void ucp_get_version(unsigned *major, unsigned *minor, unsigned *patch) {
  *major = 1, *minor = MINOR, *patch = 0;
}
char uct_tcp_component[4096];
"""
# mpirun listens on loopback alone only where there is no other device.
UNSHARE = ["unshare", "--map-root-user", "--net"]
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
os.execv(sys.argv[1], sys.argv[1:])
"""


def command(world, *arguments, **variables):
    environment = world.environment | variables
    return subprocess.run([COMMAND, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        (None, [], "^cuda_ipc"),
        (None, ["--keep-cuda-ipc"], None),
        ("all", [], "^cuda_ipc"),
        ("rc,cuda", [], "rc,cuda,cic"),
        ("cic,sm", [], "cic,sm"),
        ("^tcp", [], "^tcp,cuda_ipc"),
        ("^tcp", ["--keep-cuda-ipc"], "^tcp"),
        ("^cic", [], "^cic"),
    ],
)
def test_run_adds_to_the_users_variables(world, transport, given, options, expected):
    own = {"UCX_PLUGIN_PATH": "/theirs", "OMPI_MCA_opal_common_ucx_tls": "rc"}
    ran = command(world, "run", *options, "env", **own, **({"UCX_TLS": given} if given else {}))
    variables = dict(line.partition("=")[::2] for line in ran.stdout.splitlines())
    assert variables.get("UCX_TLS") == expected
    assert variables["UCX_PLUGIN_PATH"] == f"/theirs:{transport}"
    assert variables["OMPI_MCA_pml_ucx_devices"] == "any"
    assert "OMPI_MCA_pml_ucx_tls" not in variables


def test_run_gives_the_programs_status_or_says_what_is_missing(world, tmp_path):
    assert command(world, "run", "--", "sh", "-c", "exit 7").returncode == 7
    assert command(world, "run", "--", tmp_path / "nothing").returncode == 127
    alone = [shutil.copy(COMMAND, tmp_path), "run", "env"]
    ran = subprocess.run(alone, env={"PATH": tmp_path}, capture_output=True, text=True)
    assert (ran.returncode, "install the Python package" in ran.stderr) == (1, True)


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ({}, "ok", "chooses cic"),
        ({"UCX_TLS": "^cic"}, "failed", "does not load the transport"),
        ({"UCX_TLS": "sm,tcp"}, "failed", "no cuda_copy"),
        ({"UCX_SHM_DEVICES": "memory"}, "failed", "does not load the transport"),
    ],
)
def test_doctor_says_whether_ucx_chooses_it(world, libucx, variables, status, words):
    library = libucx / "lib/libucp.so"
    ran = command(world, "doctor", "--json", "--kind=legacy", "--ucx", library, **variables)
    (check,) = json.loads(ran.stdout)["ucx"]
    assert (check["status"], ran.returncode) == (status, int(status != "ok"))
    assert words in check["detail"]


def test_doctor_finds_the_ucx_of_each_wheel(world, libucx, nixl):
    packages = f"{libucx.parent}:{nixl.parent}"
    ran = command(world, "doctor", "--json", "--kind=legacy", PYTHONPATH=packages)
    found = [it["detail"] for it in json.loads(ran.stdout)["ucx"] if it["status"] == "ok"]
    assert all(any(str(package) in it for it in found) for package in [libucx, nixl]), ran.stdout


@pytest.mark.parametrize(
    ("minor", "reason"),
    [
        (24, "it knows UCX 1.22 to 1.23, and this is 1.24.0"),
        (22, "this UCX 1.22.0 has structs of another layout"),
    ],
)
def test_unknown_ucx_gets_one_line_and_runs_on(world, libucx, ucp, tmp_path, minor, reason):
    other, lib = tmp_path / "libucp_other.so", libucx / "lib"
    # Loaded before the real libucp, so that the module finds it first.
    needs = [f"-L{lib}", "-Wl,--no-as-needed", "-lucp", f"-Wl,-rpath,{lib}"]
    flags = ["-xc", "-", "-shared", "-fPIC", f"-DMINOR={minor}", "-o", other]
    subprocess.run(["cc", *flags, *needs], input=OTHER_UCX, text=True, check=True)
    process = world.spawn("program")
    # With libuct loaded before it, only the module sees the other struct.
    load = "import ctypes\nfor path in paths: ctypes.CDLL(str(path))"
    process.evaluate(load, paths=[lib / "libuct.so.0", other])
    process.worker(ucp).allocate("legacy", MIB)
    assert process.output() == f'cuda-ipc-cache: the UCX transport "cic" stays off: {reason}\n'


def test_it_starts_nothing_when_ucx_tls_leaves_it_out(world, ucp):
    for transports, is_started in [("^cic", False), ("all", True)]:
        process = world.spawn(f"with {transports}", {"UCX_TLS": transports})
        worker = process.worker(ucp)
        worker.map(worker.allocate("legacy", MIB))
        tasks = f"/proc/{process.child.pid}/task"
        names = subprocess.getoutput(f"cat {tasks}/*/comm")
        assert ("cic-" in names, process.output()) == (is_started, "")


def test_bad_setting_gets_one_line_and_ucx_runs_on(world, ucp):
    process = world.spawn("program", PEER_TIMEOUT="soon")
    worker = process.worker(ucp)
    worker.map(worker.allocate("legacy", MIB))
    (line,) = process.output().splitlines()
    assert "stays off" in line
    assert "PEER_TIMEOUT" in line


def test_the_manuals_program_reads_through_it(world, nixl, tmp_path):
    package("torch")
    page, program = (ROOT / "docs/ucx.md").read_text(), tmp_path / "example.py"
    program.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (expected,) = re.findall(r"print\(.*\)  # (.*)", program.read_text())
    simulate = [] if IS_REAL else ["simulate", "--", COMMAND]
    del world.environment["UCX_MEMTYPE_CACHE"]
    ran = command(world, *simulate, "run", "--", sys.executable, program, UCX_PROTO_INFO="y")
    assert (ran.returncode, ran.stderr) == (0, "")
    assert expected in ran.stdout.splitlines()
    assert "cic/cuda" in ran.stdout


def test_open_mpi_sends_device_buffers_through_it(world, tmp_path):
    prefix = os.environ.get("CIC_TEST_OPEN_MPI")
    if not prefix:
        pytest.skip("Open MPI is not installed, or CIC_TEST_OPEN_MPI does not name its prefix")
    program, source = tmp_path / "ring", HERE.parent / "examples/ring.c"
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath,{prefix}/lib", "-ldl"]
    subprocess.run(["cc", "-Wall", "-Werror", source, "-o", program, *flags], check=True)
    mpirun = [f"{prefix}/bin/mpirun", "--allow-run-as-root", "--oversubscribe"]
    first, second = (["-n", "1", "-x", f"CUDA_SIM_PROCESS={it}", program] for it in "ab")
    job = [COMMAND, "run", "--", *mpirun, *first, ":", *second]
    # PMIx would share memory at an address that the simulator has taken.
    environment = world.environment | {"CUDA_SIM_CONTROLS": "record", "PMIX_MCA_gds": "hash"}
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("it needs the right to make a network namespace")
    confined = [*UNSHARE, sys.executable, "-c", WITH_LOOPBACK, *job]
    ran = subprocess.run(
        confined, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (ran.returncode, ran.stderr) == (0, ""), ran.stderr
    assert sorted(ran.stdout.splitlines()) == [
        f"rank {rank} has 16 MiB from rank {1 - rank}" for rank in [0, 1]
    ]
    # With cuda_ipc left out, only this transport opens a handle.
    observer = world.spawn("observer")
    assert [observer.count("cuIpcOpenMemHandle_v2", it) for it in "ab"] == [1, 1]
