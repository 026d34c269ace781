"""Ctrl-C, exit and fork, each in a program of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import driver
from driver import simulator_only
from peers import own_network, run_program

SET_UP = """
import atexit
import driver
driver.use_device(0)
hooks = atexit._ncallbacks()
key, buffer, stream = cic.RemoteKey(values[0]), cic.SharedBuffer(4), driver.Stream()
"""

WAITS = {
    "mailbox": ("", "cic.Mailbox().receive()"),
    "events": ("", "cic.Events().next()"),
    "revoke": ("lease = cic.map(buffer.key)", "buffer.revoke(float('inf'))"),
    "drop": (
        "sole = [cic.register(buffer.ptr, 4)]; lease = cic.map(sole[0].key)",
        "sole.clear(); time.sleep(60)",
    ),
    "stream": ("gate = driver.Gate(stream)", "cic.register(buffer, stream=stream)"),
    "open": ("gate = driver.Gate(stream)", "cic.share(buffer, stream=stream).open()"),
    "keys": ("gate = driver.Gate(stream)", "cic.share(buffer, stream=stream).keys"),
    "transfer": (
        "cic.prefetch(key); gate = driver.Gate(stream)",
        "cic.read(key, buffer, stream=stream)",
    ),
    "trim": ("gate = driver.Gate(stream); cic.map(key).ptr", "cic.trim()"),
    "send": ("to = cic.Notifier((box := cic.Mailbox()).address)", "while True: to.send(b'', 1e9)"),
}

INTERRUPT = """
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()  # It needs the GIL.
try:
    {call}
except KeyboardInterrupt:
    print("interrupted")
if "gate" in globals():
    gate.open()
"""


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(peer, wait):
    before, call = WAITS[wait]
    if driver.IS_REAL and "Gate" in before:
        pytest.skip("needs the simulator to hold up a stream")
    program = f"{SET_UP}{before}{INTERRUPT.format(call=call)}"
    assert run_program(program, peer.share(b"four")) == ("interrupted\n", "")


@simulator_only
def test_ctrl_c_during_the_first_use_loses_no_thread():
    program = """
        import driver
        driver.control("hang=cuInit")

        def interrupt():
            driver.eventually(lambda: driver.read("hung:cuInit") > 0)
            os.kill(os.getpid(), signal.SIGINT)
            driver.control("release=cuInit")

        threading.Thread(target=interrupt).start()
        try:
            cic.settings()
            threading.Event().wait()
        except KeyboardInterrupt:
            cic.settings()
            print("cuda_ipc_cache" in [thread.name for thread in threading.enumerate()])
    """
    assert run_program(program) == ("True\n", "")


def test_ctrl_c_ends_a_wait_for_a_stopped_exporter(mortal):
    calls = [
        "cic.map(key)",
        "cic.prefetch(key)",
        "cic.read(key, buffer)",
        "cic.Notifier(values[1])",
    ]
    values = mortal.share(b"four"), mortal("mailbox = cic.Mailbox(); mailbox.address")
    os.kill(mortal.process.pid, signal.SIGSTOP)
    program = SET_UP + "".join(INTERRUPT.format(call=call) for call in calls)
    output = run_program(program, *values, CUDA_IPC_CACHE_PEER_TIMEOUT="inf")
    assert output == ("interrupted\n" * len(calls), "")


def test_exit_with_everything_alive_is_silent_and_needs_no_hook(peer):
    program = """
import arrays
mapping, event, mailbox, loop = cic.map(key), cic.IpcEvent(), cic.Mailbox(), cic.Progress("loop")
tensors = arrays.Tensor(mapping), arrays.Tensor(buffer), mapping.__dlpack__()
registrations = [cic.register(arrays.DLPackArray(arrays.noise(4))), cic.register(buffer.ptr, 4)]
leases = [cic.RegionCache().map(it.key) for it in registrations]
transfer = cic.Transfer("read", key, buffer).post()
print(atexit._ncallbacks() - hooks)
sys.exit(3)
"""
    assert run_program(SET_UP + program, peer.share(b"four"), status=3) == ("0\n", "")
    peer("buffers[-1].revoke()")


@simulator_only
def test_exit_does_not_wait_for_the_programs_own_gpu_work(peer):
    program = "gate = driver.Gate(stream); stream.fill(cic.map(key).ptr, 0, 4)"
    output = run_program(SET_UP + program, peer.share(b"four"), CUDA_IPC_CACHE_EXIT_TIMEOUT="inf")
    assert output == ("", "")


@simulator_only
def test_exit_lets_a_copy_in_flight_finish(peer):
    program = """
buffer.write(b"last")
gate = driver.Gate(stream)
cic.Transfer("write", key, buffer).post(stream)
driver.control("pause_streams")
gate.open()
print(flush=True)
"""
    key, name = peer.share(b"four"), "leaver"
    with ThreadPoolExecutor() as pool:
        driver.control("record", name)
        options = {"CUDA_SIM_PROCESS": name, "CUDA_IPC_CACHE_EXIT_TIMEOUT": "inf"}
        running = pool.submit(run_program, SET_UP + program, key, **options)
        driver.eventually(lambda: driver.read("cuStreamWriteValue32_v2", name))
        with pytest.raises(TimeoutError):
            running.result(0.5)
        driver.control("resume_streams", name)
        assert running.result() == ("\n", "")
    assert peer("buffers[-1].read()") == b"last"


def test_forked_child_gets_an_error_and_leaves_the_parent_alone(peer):
    program = """
mapping, registration, mailbox = cic.map(key), cic.register(buffer), cic.Mailbox()
transfer, cache, loop = cic.Transfer("read", key, buffer), cic.RegionCache(), cic.Progress("loop")
capsule, event = mapping.__dlpack__(), cic.IpcEvent()
transfer.post().wait()
if os.fork() == 0:
    for call in (
        lambda: cic.map(key, 0), lambda: cic.SharedBuffer(1), mapping.read, registration.revoke,
        transfer.post, transfer.wait, mailbox.receive, cache.trim, cache.stats, event.is_done,
    ):
        try:
            print(call, call())
        except cic.ForkedError:
            pass
    buffer.close()
    del mapping, registration, mailbox, transfer, cache, loop, capsule, event
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), mapping.read(), cic.map(registration.key).read())
"""
    assert run_program(SET_UP + program, peer.share(b"four")) == ("7 b'four' b'four'\n", "")


def test_child_that_is_forked_before_first_use_works():
    program = """
        cic.processes()  # It leaves a thread behind, and starts no driver.
        if os.fork() == 0:
            print(cic.map((buffer := cic.SharedBuffer(4)).key).nbytes)
        else:
            os.wait()
    """
    assert run_program(program, prefix=own_network()) == ("4\n", "")
