"""Mappings come with metadata, and go with it, with their registration or with their exporter."""

import pytest
from driver import IS_REAL, eventually
from world import KINDS, fails, pair

OPEN = "cuIpcOpenMemHandle_v2"
IMPORTS = ["legacy_mappings", "vmm_mappings", "imported_pools"]


def imports(process):
    return sum(map(process.count, IMPORTS))


def eventually_maps(process, entries):
    eventually(lambda: process.entries() == entries)


def test_loading_metadata_maps_ahead_and_only_for_the_agents_gpus(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    theirs = [exporter.share(device=0), exporter.share(device=2)]
    ours = importer.share(size=2 * theirs[0].size, device=1)
    importer.load(exporter.metadata())
    eventually_maps(importer.process, 2)

    importer.process.control("record")
    importer.move("READ", ours.pages(theirs[0].size), "exporter", theirs)
    assert importer.process.count(OPEN) == 0
    assert importer.process.count("active_contexts") == 1


def test_metadata_loaded_before_any_registration_is_mapped_after_the_first(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    exporter.share()
    importer.load(exporter.metadata())
    assert (importer.process.entries(), importer.process.count("active_contexts")) == (0, 0)
    importer.share()
    eventually_maps(importer.process, 1)


def test_partial_metadata_adds_to_what_is_loaded(world):
    exporter, _, importer, ours = pair(world)
    later = exporter.share()
    importer.load(exporter.partial_metadata(later))
    eventually_maps(importer.process, 2)
    importer.move("READ", [ours], "exporter", [later], b"read")
    assert importer.read(ours) == exporter.read(later)


def test_stopped_peer_delays_neither_loading_nor_other_peers(world):
    stopped = world.agent("stopped")
    exporter, theirs, importer, ours = pair(world, PEER_TIMEOUT="inf")
    for _ in range(40):
        stopped.share(size=4096)
    metadata = stopped.metadata()
    stopped.process.stop()

    importer.remove("exporter")
    importer.load(metadata)
    importer.load(exporter.metadata())
    importer.move("READ", [ours], "exporter", [theirs])
    assert importer.read(ours) == exporter.read(theirs)
    stopped.process.resume()
    eventually_maps(importer.process, 41)


@pytest.mark.parametrize("kind", KINDS)
def test_killing_an_exporter_frees_the_importers_mappings(world, kind):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    theirs, ours = exporter.share(kind), importer.share()
    importer.load(exporter.metadata())
    request = importer.prepare("READ", [ours], "exporter", [theirs])
    request.post()
    request.wait()
    assert importer.process.entries() == 1
    assert IS_REAL or imports(importer.process) > 0

    exporter.process.kill()
    eventually_maps(importer.process, 0)
    if not IS_REAL:
        eventually(lambda: imports(importer.process) == 0)
    with fails("nixlRemoteDisconnectError"):
        request.post()
    assert not importer.knows("exporter")
    request.release()


def test_exporter_that_dies_under_a_transfer_fails_it(world):
    exporter, theirs, importer, ours = pair(world)
    request = importer.prepare("READ", [ours], "exporter", [theirs], b"read")
    importer.process.control("pause_streams")
    request.post()
    exporter.process.kill()
    importer.process.control("resume_streams")
    with fails("nixlRemoteDisconnectError"):
        request.wait()
    request.release()
    eventually_maps(importer.process, 0)


def test_dead_peers_metadata_loads_and_its_use_fails_with_the_cause(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    theirs, ours, metadata = exporter.share(), importer.share(), exporter.metadata()
    exporter.process.kill()
    importer.load(metadata)
    assert (importer.knows("exporter"), importer.process.output()) == (True, "")
    with fails("nixlRemoteDisconnectError"):
        importer.prepare("READ", [ours], "exporter", [theirs])
    with fails("nixlRemoteDisconnectError"):
        importer.notify("exporter", b"anyone?")
    assert importer.process.output().count("has exited") == 2


def test_metadata_of_another_key_version_loads_and_its_use_fails(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    theirs, ours = exporter.share(), importer.share()
    importer.load(exporter.metadata().replace(b"CICK\x02", b"CICK\x7f"))
    with fails("nixlMismatchError"):
        importer.prepare("READ", [ours], "exporter", [theirs])
    assert "version" in importer.process.output()


def test_removing_an_agent_frees_only_what_no_other_agent_has_loaded(world):
    exporters, importers = world.spawn("exporters"), world.spawn("importers")
    kept, dropped = exporters.agent("kept"), exporters.agent("dropped")
    first, second = importers.agent("first"), importers.agent("second")
    theirs, ours = kept.share(), second.share()
    dropped.share(), first.share()
    for importer, exporter in [(first, kept), (first, dropped), (second, kept)]:
        importer.load(exporter.metadata())
    eventually_maps(importers, 2)

    first.remove("kept")
    first.remove("dropped")
    assert importers.entries() == 1
    second.move("READ", [ours], "kept", [theirs], b"read")
    assert second.read(ours) == kept.read(theirs)
    second.destroy()
    assert importers.entries() == 0
    if not IS_REAL:
        eventually(lambda: imports(importers) == 0)


def test_removing_an_agent_lets_its_transfer_in_flight_finish(world):
    exporter, theirs, importer, ours = pair(world)
    importer.process.control("pause_streams")
    importer.prepare("READ", [ours], "exporter", [theirs], b"read").post()
    importer.remove("exporter")
    assert imports(importer.process) == 1
    importer.process.control("resume_streams")
    assert eventually(exporter.notes) == {"importer": [b"read"]}
    assert importer.read(ours) == exporter.read(theirs)
    eventually(lambda: imports(importer.process) == 0)


def test_deregistered_memory_may_be_freed_at_once(world):
    exporter, theirs, importer, ours = pair(world)
    request = importer.prepare("READ", [ours], "exporter", [theirs])
    exporter.deregister(theirs)
    exporter.process.free(theirs)
    assert (importer.process.entries(), exporter.process.output()) == (0, "")
    with fails("nixlNotFoundError"):
        request.post()
    assert importer.knows("exporter")


def test_stopped_importer_costs_deregistration_one_deadline_and_a_warning(world):
    # One deadline for each registration would outlast the test's patience.
    exporter, importer = world.agent("exporter", PEER_TIMEOUT="2s"), world.agent("importer")
    theirs = [exporter.share(size=4096) for _ in range(100)]
    importer.share()
    importer.load(exporter.metadata())
    eventually_maps(importer.process, 100)
    importer.process.stop()
    exporter.deregister(*theirs)
    assert "WARN" in exporter.process.output()
    assert str(importer.process.child.pid) in exporter.process.output()
    importer.process.resume()
    eventually_maps(importer.process, 0)


def test_unshareable_memory_warns_and_serves_only_as_the_local_side(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    theirs, ours = exporter.share(), importer.share("default_pool")
    assert "default pool" in importer.process.output()
    importer.load(exporter.metadata())
    exporter.load(importer.metadata())

    importer.move("READ", [ours], "exporter", [theirs])
    assert importer.read(ours) == exporter.read(theirs)
    with fails("nixlNotSupportedError"):
        exporter.prepare("READ", [theirs], "importer", [ours])
    assert "could not share this memory" in exporter.process.output()


def test_memory_that_fails_to_export_leaves_the_metadata_loadable(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    exporter.process.control("fail_nth=cuIpcGetMemHandle:1:999")
    exporter.share("legacy")
    assert "cuIpcGetMemHandle" in exporter.process.output()
    importer.load(exporter.metadata())


def test_gpus_that_cannot_reach_each_other_call_for_another_back_end(world):
    world.environment["CUDA_SIM_CONFIG"] = "non_peers=0-1"
    exporter, importer = world.agent("exporter"), world.agent("importer")
    importer.process.control("record")  # only the simulator has that setting
    theirs, ours = exporter.share(), importer.share(device=1)
    importer.load(exporter.metadata())
    assert importer.backend_for("exporter", ours, theirs) == "UCX"


def test_range_that_is_not_gpu_memory_is_refused_with_the_cause(world):
    agent = world.spawn("agent").agent("line\nbreak %s\x1b")
    memory = agent.process.allocate("legacy")
    for wrong in [memory._replace(ptr=4096), memory._replace(size=1 << 40)]:
        with fails("nixlBackendError"):
            agent.register(wrong)
    assert agent.process.output().count("cannot register memory of 'line break %s ': ") == 2


def test_bad_setting_stops_the_back_end_and_is_named(world):
    process = world.spawn("agent", MAX_BYTES="lots")
    with fails("nixlBackendError"):
        process.agent("agent")
    assert "CUDA_IPC_CACHE_MAX_BYTES" in process.output()


@pytest.mark.parametrize("finalize", [True, False], ids=["python_exit", "c_exit"])
@pytest.mark.parametrize("together", [True, False], ids=["together", "in_turn"])
def test_both_exit_silently_with_metadata_loaded(world, together, finalize):
    processes = {name: world.spawn(name) for name in "ab"}
    agents = {name: process.agent(name) for name, process in processes.items()}
    kinds = ["legacy", "vmm_fd", "pool_fd"] if IS_REAL else KINDS
    memory = {name: list(map(agent.share, kinds)) for name, agent in agents.items()}
    for name, peer in ["ab", "ba"]:
        agents[name].load(agents[peer].metadata())
        agents[name].move("READ", memory[name], peer, memory[peer], b"never taken")

    for status, process in enumerate(processes.values(), 3):
        process.send("exit", status, finalize)
        if not together:
            process.ending()
    assert [process.ending() for process in processes.values()] == [(3, ""), (4, "")]
