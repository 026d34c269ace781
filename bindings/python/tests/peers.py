"""Other processes: one that runs what it is sent, and whole programs."""

import ast
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from driver import IS_REAL, PATIENCE

# A background job starts with SIGINT ignored, and Python then sets no handler of its own.
PRELUDE = """\
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
import cuda_ipc_cache as cic
"""
EXIT_RUNS = int(os.environ.get("CIC_TEST_EXIT_RUNS", 1 if IS_REAL else 3))
_names = itertools.count()


def _serve(connection, name, prelude):
    os.environ["CUDA_SIM_PROCESS"] = name
    scope = {}
    exec(PRELUDE + "import numpy as np, arrays, driver\ndriver.use_device(0)\n" + prelude, scope)
    while True:
        code, values = connection.recv()
        scope.update(values)
        try:
            tree = ast.parse(textwrap.dedent(code))
            last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, "<peer>", "exec"), scope)
            connection.send((last and eval(ast.unparse(last), scope), None))
        except Exception as error:
            connection.send((None, error))


class Peer:
    """A process that runs code, and returns its last expression. Values travel by pickle."""

    def __init__(self, environment=None, prelude=""):
        self.name = f"peer-{next(_names)}"
        spawn = multiprocessing.get_context("spawn")
        self._connection, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(theirs, self.name, prelude), daemon=True)
        with mock.patch.dict(os.environ, environment or dict(os.environ), clear=True):
            self.process.start()
        theirs.close()

    def __call__(self, code, **values):
        self.start(code, **values)
        return self.result()

    def start(self, code, **values):
        self._code = code
        self._connection.send((code, values))

    def result(self):
        assert self._connection.poll(4 * PATIENCE), f"the peer is stuck in {self._code}"
        result, error = self._connection.recv()
        if error:
            raise error
        return result

    def share(self, data, kind=None):
        """The key to a new buffer, which the peer keeps as the last of its `buffers`."""
        code = """
            buffers = [*globals().get("buffers", ()), cic.SharedBuffer(len(data), kind=kind)]
            buffers[-1].write(data)
            buffers[-1].key
        """
        return self(code, data=bytes(data), kind=kind)

    def register(self, expression):
        """The key to a new array, which the peer keeps as its `tensor`, with its `registration`."""
        return self(f"tensor = {expression}; (registration := cic.register(tensor)).key")

    def kill(self):
        self.process.kill()
        self.process.join()
        self._connection.close()


def own_network():
    """A command prefix under which a program can find no process but those that it starts."""
    prefix = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs a network namespace")
    return prefix


def run_program(
    code, *values, status=0, prefix=(), base=os.environ, timeout=4 * PATIENCE, **environment
):
    """Runs a program, which finds its `values` as bytes. Returns its output and its errors."""
    program = f"{PRELUDE}values = {[bytes(value) for value in values]}\n{textwrap.dedent(code)}"
    done = subprocess.run(
        [*prefix, sys.executable, "-W", "ignore::DeprecationWarning", "-c", program],
        cwd=Path(__file__).parent,
        env=base | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stderr
    return done.stdout, done.stderr


FORKS = """
class Lingering:
    '''Gives daemon threads time to ask for the GIL once the interpreter is finalising.'''
    def __del__(self, sleep=time.sleep):
        sleep(0.02)

import gc
gc.freeze()  # The children need not collect what was imported.
for scenario in {scenarios!r}:
    for _ in range({runs}):
        if os.fork() == 0:
            sys.lingering = Lingering()
            exec(scenario)
            sys.exit()
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            print("status", status, "after", scenario, flush=True)
os._exit(0)
"""


def check_silent_exits(imports, scenarios, *values, **options):
    """Each scenario ends with status 0 and no output, `CIC_TEST_EXIT_RUNS` times. Each run is
    forked from one process that has run `imports`, which must not start CUDA."""
    scenarios = [textwrap.dedent(scenario) for scenario in scenarios]
    program = imports + FORKS.format(scenarios=scenarios, runs=EXIT_RUNS)
    assert run_program(program, *values, timeout=4 * PATIENCE * EXIT_RUNS, **options) == ("", "")
