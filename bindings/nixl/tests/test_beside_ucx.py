"""Both back ends in one agent. With --timing, also the host time that each takes."""

from statistics import median

import pytest
from driver import IS_REAL, eventually
from world import fails

from build import PLUGIN

BOTH = ["UCX", "CUDA_IPC"]
BLOCK = 256
ROUNDS = 15
# Whether the request is made from prepared lists, and its notification.
WAYS = {"lists": (False, b""), "indices": (True, b""), "indices, notified": (True, b"read")}


def test_unreachable_peer_still_works_through_ucx(world):
    processes = [world.spawn(name) for name in ["importer", "near", "far"]]
    importer, near = processes[0].agent("importer", BOTH), processes[1].agent("near", BOTH)
    far = processes[2].agent("far", ["UCX"])
    far.add_backend_out_of_reach()
    ours = importer.share()

    for name, peer, expected in [("near", near, "CUDA_IPC"), ("far", far, "UCX")]:
        theirs = peer.share()
        importer.load(peer.metadata())
        importer.connect(name)
        backend = importer.backend_for(name, ours, theirs)
        assert backend == expected
        importer.move("READ", [ours], name, [theirs], b"read", [backend])
        assert importer.read(ours) == peer.read(theirs)
        assert eventually(peer.notes) == {"importer": [b"read"]}
        importer.notify(name, b"alone")
        assert eventually(peer.notes) == {"importer": [b"alone"]}

    with fails("nixlNotSupportedError"):
        importer.prepare("READ", [ours], "far", [theirs], backends=["CUDA_IPC"])
    assert "'far'" in importer.process.output()
    assert "another network namespace" in importer.process.output()


def test_memory_for_ucx_alone_does_not_spoil_the_metadata(world):
    processes = [world.spawn(name) for name in ["exporter", "importer"]]
    exporter, importer = (process.agent(process.log.stem, BOTH) for process in processes)
    theirs, ours = (process.allocate("host") for process in processes)
    exporter.register(theirs, "DRAM", BOTH)
    importer.register(ours, "DRAM", BOTH)
    assert "moves only VRAM" in exporter.process.output()

    importer.load(exporter.metadata())
    with fails("nixlNotSupportedError"):
        importer.prepare("READ", [ours], "exporter", [theirs], b"", ["CUDA_IPC"], "DRAM")
    importer.move("WRITE", [ours], "exporter", [theirs], b"written", ["UCX"], "DRAM")
    assert eventually(exporter.notes) == {"importer": [b"written"]}


def test_example_runs(world):
    done = world.run(PLUGIN / "examples/choose_backend.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "CUDA_IPC: hello from the other process\n"


@pytest.mark.parametrize("count", [1, 1024, 100_000])
def test_both_back_ends_read_the_same_scattered_blocks(world, pytestconfig, report, count):
    processes = [world.spawn(name) for name in ["exporter", "importer"]]
    exporter = processes[0].agent("exporter", BOTH)
    importer = processes[1].agent("importer", BOTH, enable_prog_thread=False)
    size = max(count, 4096) * BLOCK
    memory = {b: [a.share(size=size, backends=[b]) for a in (importer, exporter)] for b in BOTH}
    importer.load(exporter.metadata())
    readers = {}
    for backend, (ours, theirs) in memory.items():
        readers[backend] = importer.timer(backend, ours, "exporter", theirs, count, BLOCK, "READ")
        for way in WAYS.values():
            readers[backend].scramble()
            readers[backend].time(*way, 1)
            readers[backend].check(exporter.read(theirs))
    if not pytestconfig.getoption("--timing"):
        return

    if not IS_REAL:
        importer.process.control("no_bytes")
    if not report:
        report.append(
            "Driver: " + ("real" if IS_REAL else "simulator, moving no bytes (not a GPU)")
        )
        report.append(f"Microseconds a read of {BLOCK}-byte blocks, median of {ROUNDS} rounds:")
        columns = "".join(f"{title:>10}" for title in ["UCX", "CUDA_IPC", "ratio"])
        report.append(f"{'':28}{'elapsed':>30}{'CPU':>30}")
        report.append(f"{'descriptors':>11} {'made from':<18}"[:28] + 2 * columns)
    for title, way in WAYS.items():
        samples = {backend: [] for backend in BOTH}
        for turn in range(ROUNDS):
            for backend in BOTH if turn % 2 else reversed(BOTH):
                exporter.notes()
                samples[backend].append(readers[backend].time(*way, min(200, 1 + 8192 // count)))
        row = f"{count:>10} {title:<17}"
        for clock in range(2):
            ucx, ours = (1e6 * median(sample[clock] for sample in samples[b]) for b in BOTH)
            row += f"{ucx:10.1f}{ours:10.1f}{ucx / ours:10.1f}"
        report.append(row)
