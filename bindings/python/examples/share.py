"""Two processes share one array. It needs no array library; with PyTorch, the exporter would call
`cic.register(tensor)` and the importer `cic.map(key).to_torch()`."""

import multiprocessing

import cuda_ipc_cache as cic


def importer(key: cic.RemoteKey) -> None:
    with cic.map(key) as mapping:
        print("importer reads", mapping.read())

    # A transfer copies blocks with no mapping to look after.
    with cic.SharedBuffer(5) as local:
        local.write(b"OLLEH")
        backwards = [4, 3, 2, 1, 0]
        cic.Transfer(
            "write", key, local, local_offsets=backwards, remote_offsets=range(5), lengths=1
        ).post().wait()


def exporter() -> None:
    with cic.SharedBuffer(5) as buffer:
        buffer.write(b"hello")
        # CUDA does not survive a fork.
        child = multiprocessing.get_context("spawn").Process(target=importer, args=(buffer.key,))
        child.start()
        child.join()
        print("exporter reads", buffer.read())


if __name__ == "__main__":
    exporter()
