"""The importer's side of a timed NIXL request."""

import time

import numpy as np

from agent import package


class Timer:
    """Moves `count` blocks, shuffled on both sides, through one back end."""

    def __init__(self, agent, backend, local, peer, remote, count, block, operation):
        self.operation = getattr(package._bindings, f"NIXL_{operation}")
        self.agent, self.backends = agent.agent, [agent.backends[backend]]
        self.local, self.peer, self.block = local, peer, block
        shuffle = np.random.default_rng(count).permutation
        self.orders = [shuffle(local.size // block)[:count].astype(np.int32) for _ in range(2)]

        def describe(memory, blocks):
            rows = np.empty((len(blocks), 3), np.uint64)
            rows[:] = memory.ptr, block, memory.device
            rows[:, 0] += blocks.astype(np.uint64) * np.uint64(block)
            return agent.get_xfer_descs(rows, "VRAM")

        self.lists = describe(local, self.orders[0]), describe(remote, self.orders[1])
        everything = np.arange(local.size // block)
        self.prepped = [
            agent.prep_xfer_dlist(name, describe(memory, everything), backends=[backend])
            for name, memory in [("NIXL_INIT_AGENT", local), (peer, remote)]
        ]

    def time(self, by_index, note, repeats):
        """Elapsed and CPU seconds for one request, from its making to its release."""
        # The bindings themselves, so that as little Python as possible is timed.
        agent, operation, busy = self.agent, self.operation, package._bindings.NIXL_IN_PROG
        make, arguments = (
            agent.createXferReq,
            (operation, *self.lists, self.peer, note, self.backends),
        )
        if by_index:
            (local, remote), (ours, theirs) = (side._handle for side in self.prepped), self.orders
            make = agent.makeXferReq
            arguments = (operation, local, ours, remote, theirs, note, self.backends)
        cpu, start = time.process_time(), time.perf_counter()
        for _ in range(repeats):
            request = make(*arguments)
            status = agent.postXferReq(request, "")
            while status == busy:
                status = agent.getXferStatus(request)
            agent.releaseXferReq(request)
        return (time.perf_counter() - start) / repeats, (time.process_time() - cpu) / repeats

    def scramble(self):
        self.local.scramble()

    def check(self, remote):
        """`remote` is the peer's memory after a request."""
        sides = (
            np.frombuffer(it, np.uint8).reshape(-1, self.block)
            for it in [self.local.read(), remote]
        )
        ours, theirs = (side[order] for side, order in zip(sides, self.orders, strict=True))
        assert np.array_equal(ours, theirs), "wrong bytes"
