"""Chooses the driver, and fails any test in which the simulator sees it misused.

`CIC_TEST_DRIVER=real` uses the real driver. Otherwise the simulator is the library that
`CIC_TEST_SIMULATOR` names, or the one that `cargo build -p cuda-ipc-cache-sim` made.
"""

import gc
import os
import tempfile

import pytest

import cuda_ipc_cache as cic
import driver
from builds import find_built
from peers import Peer


@pytest.fixture(scope="session", autouse=True)
def machine():
    with tempfile.TemporaryDirectory(prefix="cuda-sim-") as directory:
        if not driver.IS_REAL:
            library = find_built("libcuda_ipc_cache_sim.so", "CIC_TEST_SIMULATOR")
            os.environ["CUDA_IPC_CACHE_DRIVER"] = str(library)
            os.environ["CUDA_SIM_MACHINE"] = directory
        os.environ["CUDA_IPC_CACHE_PEER_TIMEOUT"] = f"{driver.PATIENCE}s"
        yield


@pytest.fixture(autouse=True)
def well_behaved(machine):
    driver.use_device(0)
    if driver.IS_REAL:
        yield
        return
    before = driver.violations(), driver.read("early_frees")
    yield
    driver.control("reset")
    gc.collect()
    assert (driver.violations(), driver.read("early_frees")) == before


@pytest.fixture(scope="session")
def peer(machine):
    """One process for all the tests that leave it alive."""
    process = Peer()
    yield process
    process.kill()


@pytest.fixture(scope="module")
def engine(machine):
    """A process for tests that leave registrations and shares behind."""
    process = Peer()
    yield process
    process.kill()


@pytest.fixture
def mortal():
    process = Peer()
    yield process
    process.kill()


@pytest.fixture
def cache():
    return cic.RegionCache()


@pytest.fixture
def events():
    queue = cic.Events()
    while queue.next(0):
        pass
    return queue
