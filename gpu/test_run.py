"""The bundle's runner, in an empty environment, with scripts in place of the programs it starts."""

import gzip
import re
import shutil
import subprocess
from pathlib import Path

import pytest

RUN = Path(__file__).with_name("run")
PARTS = re.findall(r"^    '(\S+) \d+ \w+'$", RUN.read_text(), re.MULTILINE)
PROGRAMS = ["c-calls", "contract", "cuda-ipc-cache", "hits", "lifecycle", "transfers"]
PASSES = "#!/bin/sh\necho started\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def bundle(tmp_path):
    bundle = tmp_path / "a bundle"
    files = [f"bin/{name}" for name in [*PROGRAMS, "libcuda_ipc_cache_sim.so"]]
    files += ["built-from.txt", "ucx/run", "tools/python3", "tools/nvidia-smi", "python/nixl"]
    for name in files:
        write(bundle / name, PASSES)
    (bundle / "bin/suite.gz").write_bytes(gzip.compress(PASSES.encode()))
    python = RUN.parent.parent / "bindings/python"
    for name in ["tests", "benches"]:
        shutil.copytree(python / name, bundle / "python/bindings/python" / name)
    shutil.copy(RUN, bundle)
    return bundle


def run(bundle, *parts, **environment):
    """Returns the exit status, and each part's outcome."""
    results = bundle.parent / "results"
    environment["PATH"] = f"{bundle}/tools:/usr/bin:/bin"
    command = [bundle / "run", results, *parts]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stderr == ""
    summary = (results / "summary.txt").read_text()
    return done.returncode, dict(re.findall(r"^(\S+) +\d+ s +\S+ +(.*)$", summary, re.MULTILINE))


@pytest.mark.parametrize("environment", [{}, {"CIC_TEST_DRIVER": "sim"}])
def test_every_part_starts(bundle, environment):
    assert "suite" in PARTS
    assert run(bundle, **environment) == (0, dict.fromkeys(PARTS, "ok"))


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("exit 3", "FAILED: status 3"),
        ("exec tail -f /dev/null", "FAILED: stopped at its limit of"),
        ("echo 'driver: the simulator'", "FAILED: it ran on the simulator"),
    ],
)
def test_a_failing_part_loses_only_itself(bundle, script, outcome):
    write(bundle / "bin/hits", f"#!/bin/sh\n{script}\n")
    status, outcomes = run(bundle, "hits=3", "suite")
    assert status == 1
    assert outcomes["hits"].startswith(outcome)
    assert outcomes["suite"] == "ok"
