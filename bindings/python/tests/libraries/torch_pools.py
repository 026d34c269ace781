"""A program for test_torch_install.py: pools on a side stream, and receivers that die early."""

import multiprocessing
import os
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import cuda_ipc_cache as cic
import cuda_ipc_cache.torch
from driver import eventually
from tensors import fill, full, slow_side_stream

# Its processes start at once, with PyTorch imported and CUDA not yet started.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tensors", "cuda_ipc_cache.torch"])


def first(tensor):
    return tensor.tolist()[0]


def check_follows_side_stream(call):
    tensor = full(0)
    with slow_side_stream():
        assert call(fill(tensor, 5)) == 5


def check_nothing_is_held():
    eventually(lambda: cic.stats().shares.live == 0)


class Fatal:
    def __reduce__(self):
        return os._exit, (0,)


def main():
    cuda_ipc_cache.torch.install()
    with CONTEXT.Pool(1) as pool:
        pool.apply(first, [full(0)])
        check_follows_side_stream(lambda it: pool.apply(first, [it]))
        check_follows_side_stream(lambda it: pool.map(first, [it])[0])
        check_follows_side_stream(lambda it: next(pool.imap(first, [it])))
        pid = pool.apply(os.getpid)
        pool.apply_async(first, [Fatal(), cic.share(full(1))])
        # The worker must read that task first: `terminate` unpickles unread tasks in this process.
        assert pool.apply(os.getpid) != pid
        eventually(lambda: cic.stats().shares.unopened == 1)
    check_nothing_is_held()

    with ProcessPoolExecutor(1, CONTEXT) as executor:
        executor.submit(first, full(0)).result()
        check_follows_side_stream(lambda it: executor.submit(first, it).result())
        pid = executor.submit(os.getpid).result()
        os.kill(pid, signal.SIGSTOP)
        future = executor.submit(first, full(1))
        eventually(lambda: cic.stats().shares.unopened == 1)
        os.kill(pid, signal.SIGKILL)
        assert isinstance(future.exception(), BrokenExecutor)
        check_nothing_is_held()

    child = CONTEXT.Process(target=first, args=[Fatal(), cic.share(full(1))])
    child.start()
    child.join()
    del child
    check_nothing_is_held()
    print("done")


if __name__ == "__main__":
    main()
