"""Times requests through NIXL's UCX back end, with this transport and with stock cuda_ipc.

benches/ucx/nixl runs it. Arguments: the folder of the built libraries, and each NIXL's folder
or archive.
"""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from driver import IS_REAL, MIB
from world import World, link_simulator

BLOCK, SIZE, SAMPLES = 4096, 64 * MIB, 5 if IS_REAL else 21
# Descriptors in a request, and requests in a sample.
SHAPES = [(1, 100), (1024, 4), (16384, 1)]
SETTINGS = {
    # After a keepalive over TCP, a flush would wait for the exporter, which makes no progress here.
    "UCX_KEEPALIVE_INTERVAL": "inf",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
}


class Pair:
    """An exporter and an importer. The importer is stopped while the other pair is timed."""

    def __init__(self, world, name, variables, has_thread):
        processes = [world.spawn(f"{name} {role}", SETTINGS | variables) for role in "ab"]
        self.exporter = processes[0].agent("exporter", ["UCX"], enable_prog_thread=False)
        self.process = processes[1]
        self.agent = self.process.agent("importer", ["UCX"], enable_prog_thread=has_thread)
        self.theirs, self.ours = self.exporter.share(size=SIZE), self.agent.share(size=SIZE)
        self.agent.load(self.exporter.metadata())
        self.agent.send("move", "READ", [self.ours], "exporter", [self.theirs])
        while not self.process.pipe.poll():
            self.exporter.notes()
        self.process.answer()
        self.exporter.notes()
        self.process.stop()

    def prepare(self, operation, count):
        """Checks the bytes, and returns the driver calls of one request."""
        self.process.resume()
        arguments = "UCX", self.ours, "exporter", self.theirs, count, BLOCK, operation
        self.timer, calls = self.agent.timer(*arguments), None
        if not IS_REAL:
            self.process.control("reset")
        self.timer.scramble()
        self.timer.time(True, b"", 1)
        self.timer.check(self.exporter.read(self.theirs))
        if not IS_REAL:
            self.process.control("no_bytes,record,clear_calls")
            self.timer.time(True, b"", 1)
            calls = self.process.count("*")
            self.process.control("reset,no_bytes")
        self.process.stop()
        return calls

    def time(self, repeats):
        self.process.resume()
        self.timer.time(True, b"", repeats)
        elapsed, _ = self.timer.time(True, b"", repeats)
        self.process.stop()
        return elapsed


def compare(world, built, nixl, has_thread, lists):
    (package,) = (path.name for path in Path(nixl).glob("nixl_cu1[23]"))
    common = {
        "PYTHONPATH": f"{nixl}:{os.environ.get('PYTHONPATH', nixl)}",
        "NIXL_UCX_SGL_ENABLE": "y" if lists else "n",
    }
    ours = {"UCX_PLUGIN_PATH": str(built / "ucx"), "UCX_TLS": "^cuda_ipc"}
    pairs = [
        Pair(world, "stock", common, has_thread),
        Pair(world, "cic", common | ours, has_thread),
    ]
    for operation in ["WRITE"] if lists else ["READ", "WRITE"]:
        for count, repeats in SHAPES:
            calls = [pair.prepare(operation, count) for pair in pairs]
            samples = [[pair.time(repeats) for pair in pairs] for _ in range(SAMPLES)]
            times = list(zip(*samples, strict=True))
            stock, cic = (min(it) * 1e9 / count for it in times)
            by_median = statistics.median(times[0]) / statistics.median(times[1])
            work = f"{'list ' * lists}{operation.lower()} of {count:,}"
            cells = [package, "yes" if has_thread else "no", work, f"{stock:,.0f}", f"{cic:,.0f}"]
            cells += [f"{stock / cic:.2f}", f"{by_median:.2f}"]
            cells += [] if IS_REAL else [f"{it:,}" for it in calls]
            print("|", " | ".join(cells), "|", flush=True)


def main(built, *nixls):
    built = Path(built).resolve()
    where = "a GPU" if IS_REAL else "the simulator (not a GPU; the timed requests move no bytes)"
    print(f"NIXL's UCX back end on {where}")
    print(f"Shuffled blocks of {BLOCK} bytes; the best of {SAMPLES} samples, in ns a descriptor\n")
    titles = ["NIXL", "Progress thread", "Request", "cuda_ipc", "cic", "Times faster", "By medians"]
    titles += [] if IS_REAL else ["Driver calls: cuda_ipc", "cic"]
    print("|", " | ".join(titles), "|\n|" + "---|" * 3 + "--:|" * (len(titles) - 3))
    for nixl in nixls:
        for has_thread, lists in [(False, False), (True, False), (False, True)]:
            with tempfile.TemporaryDirectory() as scratch:
                world = World(Path(scratch), link_simulator(built, Path(scratch, "simulator")))
                try:
                    compare(world, built, nixl, has_thread, lists)
                except BaseException:
                    world.end()
                    raise
                for process in world.processes:
                    process.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        if sys.argv[-1].endswith(".tar.xz"):
            shutil.unpack_archive(sys.argv.pop(), unpacked)
            sys.argv.append(unpacked)
        main(*sys.argv[1:])
