"""Bytes and notifications arrive where they should."""

import random

import pytest
from driver import MIB, eventually
from world import KINDS, fails, pair

WINDOW = 1024


def collect(agent, sender, count):
    notes = []
    eventually(lambda: notes.extend(agent.notes().get(sender, [])) or len(notes) >= count)
    return notes


@pytest.mark.parametrize("kind", KINDS)
def test_both_agents_read_and_write_with_notifications(world, kind):
    processes = {name: world.spawn(name) for name in "ab"}
    agents = {name: process.agent(name) for name, process in processes.items()}
    pages = {name: agent.share(kind, 6 * MIB).pages(3 * MIB // 4) for name, agent in agents.items()}
    agents["a"].load(agents["b"].metadata())
    agents["b"].load(agents["a"].metadata())

    for name, peer in ["ab", "ba"]:
        for operation in ["READ", "WRITE"]:
            ours, theirs = pages[name].pop(), pages[peer].pop(1)
            source = agents[peer].read(theirs) if operation == "READ" else agents[name].read(ours)
            agents[name].move(operation, [ours], peer, [theirs], operation.encode())
            assert eventually(agents[peer].notes) == {name: [operation.encode()]}
            assert agents[name].read(ours) == agents[peer].read(theirs) == source
    assert [process.output() for process in processes.values()] == ["", ""]


def test_pages_chosen_by_index_come_from_the_right_layers(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    # Two layers are the halves of one allocation, so their keys start at an offset within it.
    halves = exporter.process.allocate("legacy", 2 * MIB).pages(MIB)
    for half in halves:
        exporter.write(half, random.Random(half.ptr).randbytes(MIB))
        exporter.register(half)
    layers = [*halves, exporter.share("vmm_fd"), exporter.share("pool_fd")]
    ours = importer.share(size=4 * MIB)
    importer.load(exporter.metadata())

    size, chosen = 4096, random.Random(0)
    theirs = [page for layer in layers for page in layer.pages(size)]
    targets, sources = (chosen.sample(range(len(theirs)), 300) for _ in range(2))
    expected, source = bytearray(importer.read(ours)), b"".join(map(exporter.read, layers))
    for to, start in zip(targets, sources, strict=True):
        expected[to * size : (to + 1) * size] = source[start * size : (start + 1) * size]
    request = importer.prepare_by_index(
        "READ", ours.pages(size), targets, "exporter", theirs, sources, b"request-7:1"
    )
    request.post()
    assert eventually(exporter.notes) == {"importer": [b"request-7:1"]}
    request.wait()
    assert importer.read(ours) == expected


def test_request_is_posted_again_with_new_bytes_and_a_new_note(world):
    exporter, theirs, importer, ours = pair(world)
    request = importer.prepare("READ", [ours], "exporter", [theirs])
    for note in [b"one", b"two"]:
        exporter.write(theirs, note)
        request.post(note)
        request.wait()
        assert importer.read(ours).startswith(note)
        assert eventually(exporter.notes) == {"importer": [note]}


def test_notification_waits_for_the_bytes_and_needs_no_polling(world):
    exporter, theirs, importer, ours = pair(world)
    importer.process.control("pause_streams")
    assert importer.prepare("WRITE", [ours], "exporter", [theirs], b"written").post() == "PROC"
    importer.notify("exporter", b"posted")
    assert eventually(exporter.notes) == {"importer": [b"posted"]}
    importer.process.control("resume_streams")
    assert eventually(exporter.notes) == {"importer": [b"written"]}
    assert exporter.read(theirs) == importer.read(ours)


def test_one_request_spans_gpus_and_notifies_after_all_of_them(world):
    exporter, importer = world.agent("exporter"), world.agent("importer")
    theirs = exporter.share("vmm_fd", 4 * MIB).pages(MIB)
    first, second = (importer.share("vmm_fd", 2 * MIB, device).pages(MIB) for device in [0, 1])
    ours = [first[0], second[0], first[1], second[1]]
    importer.load(exporter.metadata())
    importer.move("READ", ours, "exporter", theirs, b"read")
    assert eventually(exporter.notes) == {"importer": [b"read"]}
    assert list(map(importer.read, ours)) == list(map(exporter.read, theirs))

    # The last GPU's copies carry the notification, so they wait for the others to succeed.
    request = importer.prepare("READ", ours, "exporter", theirs, b"again")
    importer.process.control("pause_streams,record")
    assert request.post() == "PROC"
    assert importer.process.count("cuEventRecord") == 1


def test_device_id_is_only_a_label(world):
    exporter, theirs, importer, _ = pair(world)
    ours = importer.process.allocate("legacy")
    importer.register(ours._replace(device=77))
    importer.move("READ", [ours._replace(device=77)], "exporter", [theirs])
    assert importer.read(ours) == exporter.read(theirs)


def test_agent_copies_and_notifies_within_itself(world):
    agent = world.agent("alone")
    source, target = agent.share(), agent.share("vmm_fd")
    expected = agent.read(source)
    agent.move("WRITE", [source], "alone", [target], b"copied")
    agent.notify("alone", b"told")
    assert agent.read(target) == expected
    assert collect(agent, "alone", 2) == [b"copied", b"told"]
    agent.deregister(source, target)
    assert (agent.process.entries(), agent.process.output()) == (0, "")


def test_agents_of_one_process_have_their_own_mailboxes_and_names(world):
    process, outsider = world.spawn("shared"), world.agent("outsider")
    first, second = process.agent("first"), process.agent("second: ü")
    ours, theirs = first.share(), second.share()
    first.load(second.metadata())
    first.move("READ", [ours], "second: ü", [theirs], b"\0\xff")
    assert first.read(ours) == second.read(theirs)
    assert eventually(second.notes) == {"first": [b"\0\xff"]}

    # The outsider has loaded nobody's metadata.
    for name, agent in [("first", first), ("second: ü", second)]:
        agent.load(outsider.metadata())
        agent.notify("outsider", b"")
        assert eventually(outsider.notes) == {name: [b""]}
    assert first.notes() == {}


def test_full_mailbox_holds_a_request_back_and_loses_nothing(world):
    exporter, theirs, importer, ours = pair(world, PEER_TIMEOUT="inf")
    backlog = [b"%d" % number for number in range(WINDOW)]
    importer.notify("exporter", *backlog)
    request = importer.prepare("READ", [ours], "exporter", [theirs], b"last")
    assert (request.post(), request.state()) == ("PROC", "PROC")

    assert collect(exporter, "importer", WINDOW) == backlog
    request.wait()
    assert eventually(exporter.notes) == {"importer": [b"last"]}
    assert importer.read(ours) == exporter.read(theirs)


def test_mailbox_that_stays_full_fails_its_senders_at_the_deadline(world):
    _, theirs, importer, ours = pair(world, PEER_TIMEOUT="2s")
    importer.notify("exporter", *[b""] * WINDOW)
    with fails("nixlBackendError"):
        importer.notify("exporter", b"one too many")
    with fails("nixlBackendError"):
        importer.move("READ", [ours], "exporter", [theirs], b"one too many")
    assert importer.process.output().count("is behind with") == 2


def test_overlong_notification_is_refused(world):
    _, theirs, importer, ours = pair(world)
    before = importer.read(ours)
    with fails("nixlInvalidParamError"):
        importer.move("READ", [ours], "exporter", [theirs], bytes(MIB))
    assert "bytes in a notification" in importer.process.output()
    assert importer.read(ours) == before


def test_release_waits_for_the_copies_in_flight(world):
    exporter, theirs, importer, ours = pair(world, PEER_TIMEOUT="inf")
    request = importer.prepare("READ", [ours], "exporter", [theirs])
    importer.process.control("pause_streams,record")
    request.post()
    request.send("release")
    eventually(lambda: exporter.process.count("cuEventQuery", "importer") > 100)
    assert not importer.process.pipe.poll()
    exporter.process.control("resume_streams", "importer")
    importer.process.answer()
    assert importer.read(ours) == exporter.read(theirs)


def test_release_waits_again_after_a_new_post(world):
    exporter, theirs, importer, ours = pair(world, PEER_TIMEOUT="2s")
    request = importer.prepare("READ", [ours], "exporter", [theirs], b"read")
    for _ in range(2):
        importer.process.control("pause_streams")
        request.post()
        with fails("nixlRepostActiveError"):
            request.release()
        importer.process.control("resume_streams")
        assert eventually(exporter.notes) == {"importer": [b"read"]}


def test_release_of_stalled_copies_is_refused_once_and_they_still_land(world):
    exporter, theirs, importer, ours = pair(world, PEER_TIMEOUT="2s")
    request = importer.prepare("READ", [ours], "exporter", [theirs], b"read")
    importer.process.control("pause_streams")
    request.post()
    with fails("nixlRepostActiveError"):
        request.release()
    assert "keep their memory" in importer.process.output()
    request.release()
    importer.process.control("resume_streams")
    assert eventually(exporter.notes) == {"importer": [b"read"]}
    assert importer.read(ours) == exporter.read(theirs)
