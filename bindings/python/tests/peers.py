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

import pytest

from driver import PATIENCE

# A background job starts with SIGINT ignored, and Python then sets no handler of its own.
PRELUDE = """\
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
import cuda_ipc_cache as cic
"""
_names = itertools.count()


def _serve(connection, name):
    os.environ["CUDA_SIM_PROCESS"] = name
    scope = {}
    exec(PRELUDE + "import numpy as np, arrays, driver\ndriver.use_device(0)", scope)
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

    def __init__(self):
        self.name = f"peer-{next(_names)}"
        spawn = multiprocessing.get_context("spawn")
        self._connection, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(theirs, self.name), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, code, **values):
        self._connection.send((code, values))
        assert self._connection.poll(4 * PATIENCE), f"the peer is stuck in {code}"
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


def run_program(code, *values, status=0, prefix=(), **environment):
    """Runs a program, which finds its `values` as bytes. Returns its output and its errors."""
    program = f"{PRELUDE}values = {[bytes(value) for value in values]}\n{textwrap.dedent(code)}"
    done = subprocess.run(
        [*prefix, sys.executable, "-W", "ignore::DeprecationWarning", "-c", program],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert done.returncode == status, done.stderr
    return done.stdout, done.stderr
