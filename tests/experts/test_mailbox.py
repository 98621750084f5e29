"""The host's end of the mailbox, with the test in the GPU's place."""

import ctypes
import mmap
import os
import time

import numpy as np
import pytest
from support.expert_files import resident

from headrace.backends.cuda.offload.host_tier import MOST_ASSISTS
from headrace.backends.cuda.offload.slot_layout import MOST_PARTS
from headrace.errors import InferenceError
from headrace.experts.server import MAILBOX_BYTES, MailboxServer, Pinned

Row = ctypes.c_ulonglong * MOST_PARTS
Assist = ctypes.c_int * 3
Line = ctypes.c_uint * 16
Apply = ctypes.CFUNCTYPE(
    None,
    ctypes.c_void_p,
    ctypes.c_int,
    ctypes.POINTER(Assist),
    ctypes.c_int,
    ctypes.POINTER(Row),
    ctypes.c_void_p,
    ctypes.c_void_p,
)
CAPSULE_NAME = b"headrace.ExpertComputer"


class Eviction(ctypes.Structure):
    _fields_ = (("layer", ctypes.c_int), ("expert", ctypes.c_int), ("log_count", ctypes.c_float))


class Mailbox(ctypes.Structure):
    _fields_ = (
        ("posted", ctypes.c_uint),
        ("layer", ctypes.c_int),
        ("clock", ctypes.c_int),
        ("fetch_count", ctypes.c_int),
        ("assist_count", ctypes.c_int),
        ("in_prompt", ctypes.c_int),
        ("guess_count", ctypes.c_int),
        ("sure_guesses", ctypes.c_int),
        ("guesses", ctypes.c_int * 4),
        ("experts", ctypes.c_int * 1024),
        ("heat", ctypes.c_float * 1024),
        ("evictions", Eviction * 1024),
        ("assists", Assist * MOST_ASSISTS),
        ("padding", ctypes.c_char * 16),
        ("fetched", Line),
        ("assisted", Line),
        ("failed", Line),
        ("addresses", Row * 1024),
        ("guessed", Row * 4),
        ("demotions", ctypes.c_ulonglong * 2 * 1024),
        ("tail", ctypes.c_char * 32),
    )


class Computer(ctypes.Structure):
    _fields_ = (("context", ctypes.c_void_p), ("apply", Apply))


class FakeGpu:
    def __init__(self, file, store):
        self.file, self.applied = file, []
        self.mailbox = Mailbox.from_buffer(mmap.mmap(-1, MAILBOX_BYTES))
        self.computer = Computer(None, Apply(self.apply))
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new_capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        self.server = MailboxServer(
            store,
            ctypes.addressof(self.mailbox),
            [Pinned(address, nbytes, address) for address, nbytes in store.regions],
            computer=new_capsule(ctypes.addressof(self.computer), CAPSULE_NAME, None),
            inputs_address=64,
            outputs_address=128,
        )

    def apply(self, _, layer, assists, count, parts, inputs, outputs):
        for assist, row in zip(assists[:count], parts[:count], strict=True):
            right = self.file.holds(layer, assist[0], row[:3]) and (inputs, outputs) == (64, 128)
            self.applied.append((*assist, right))

    def ask(self, layer, experts, assists=(), evicted=(), guesses=(), sure=0):
        box = self.mailbox
        evictions = [*evicted, *[(-1, 0)] * (len(experts) - len(evicted))]
        box.evictions[: len(experts)] = [Eviction(*each) for each in evictions]
        box.guesses[: len(guesses)], box.guess_count, box.sure_guesses = guesses, len(guesses), sure
        box.layer, box.fetch_count, box.assist_count = layer, len(experts), len(assists)
        box.experts[: len(experts)] = experts
        box.assists[: len(assists)] = [Assist(*assist) for assist in assists]
        box.posted += 1
        self.server.wake()
        deadline = time.monotonic() + 300
        while box.assisted[0] != box.posted and time.monotonic() < deadline:
            time.sleep(0.001)
        self.server.rest()
        assert box.fetched[0] == box.assisted[0] == box.posted
        return [row[:3] for row in box.addresses[: len(experts)]]

    def gets(self, layer, experts, assists=()):
        rows = self.ask(layer, experts, assists)
        return all(self.file.holds(layer, *pair) for pair in zip(experts, rows, strict=True))


@pytest.fixture
def gpu(file, open_store):
    store = open_store(file, 4)
    fake = FakeGpu(file, store)
    fake.store = store
    yield fake
    fake.server.close()


def test_a_whole_wave_is_valid_at_once(gpu):
    assert ctypes.sizeof(Mailbox) == MAILBOX_BYTES
    assert gpu.store.wave == 4
    for layer, experts in ((2, [7, 0, 3, 5]), (0, [1, 2, 3, 4]), (0, [4, 6]), (4, [])):
        assert gpu.gets(layer, experts)
    assert gpu.store.counters().ram_hits == 1


def test_each_assist_is_applied_once_to_the_right_bytes(gpu):
    assists = [(3, 0, 0), (6, 0, 1), (3, 1, 2), (1, 1, 3)]
    assert gpu.gets(2, [0, 1], assists)
    assert sorted(gpu.applied) == sorted((*assist, True) for assist in assists)
    assert gpu.store.counters().disk_reads == 4


def test_a_prompts_many_assists_are_all_applied(gpu):
    assists = [(row // 50, row, row) for row in range(200)]
    assert gpu.gets(2, [], assists)
    assert sorted(gpu.applied) == [(*assist, True) for assist in assists]


def demote(gpu, index, layer, expert):
    """Write an expert where the answer says, laid out as in a GPU's slot."""
    address, nbytes = gpu.mailbox.demotions[index]
    parts = [gpu.file.data[p.offset :][: p.nbytes] for p in gpu.file.layers[layer].parts(expert)]
    image = b"".join(part + bytes(-len(part) % 256) for part in parts)
    assert nbytes == len(image)
    ctypes.memmove(address, image, nbytes)
    return parts


def test_an_evicted_expert_takes_the_slot_of_one_that_the_gpu_holds(gpu):
    gpu.ask(2, [0])
    gpu.ask(2, [], [(1, 0, 0), (2, 0, 1)])
    gpu.ask(2, [3], evicted=[(1, 7)])
    parts = demote(gpu, 0, 2, 7)
    assert resident(gpu.store)[2] == {1, 2, 3}  # and 7 only once the GPU has gone on
    reads = gpu.store.counters().disk_reads
    (row,) = gpu.ask(2, [7], evicted=[(1, 3)])
    assert [ctypes.string_at(at, len(parts[0])) for at in row] == parts
    assert gpu.store.counters().disk_reads == reads
    assert list(gpu.mailbox.demotions[0]) == [0, 0]  # RAM still has it


@pytest.mark.parametrize("when", ["unanswered", "under way", "done"])
def test_nothing_is_kept_that_a_failing_gpu_demoted(gpu, when):
    """Here it never writes the slot at all."""
    if when == "unanswered":
        gpu.mailbox.posted += 1
        gpu.server.abandon()
        gpu.mailbox.posted -= 1
        gpu.store.forget_demoted()
    gpu.ask(2, [3], evicted=[(1, 7)])
    if when == "done":
        gpu.ask(2, [])
    if when != "unanswered":
        gpu.store.forget_demoted()
    assert gpu.gets(2, [7])


def test_a_popular_expert_outlasts_one_used_more_recently(gpu):
    gpu.ask(2, [], [(expert, 0, expert) for expert in range(4)])
    counts, floors = np.zeros(8), np.zeros(8)
    counts[1:4], floors[0] = [0.5, 0.4, 0.6], 0.1
    gpu.store.set_counts(2, counts, floors, np.zeros(8, bool), 0)
    gpu.mailbox.clock = 100
    gpu.ask(2, [7])
    assert resident(gpu.store)[2] == {0, 1, 3, 7}


def test_guesses_are_located_if_in_ram_and_read_if_sure(gpu):
    gpu.ask(2, [5])
    gpu.ask(0, [], guesses=[1, 5, 2], sure=2)
    on_disk, in_ram, doubtful = (row[:3] for row in gpu.mailbox.guessed[:3])
    assert on_disk == doubtful == [0, 0, 0]
    assert gpu.file.holds(2, 5, in_ram)
    deadline = time.monotonic() + 300
    while 1 not in resident(gpu.store)[2] and time.monotonic() < deadline:
        time.sleep(0.001)
    assert resident(gpu.store)[2] == {1, 5}
    assert gpu.gets(2, [0, 2, 3, 4])  # a wrong guess keeps no slot from a whole wave


def test_a_lease_leaves_a_fetch_its_slots(gpu):
    gpu.ask(2, [0, 1, 2, 3])
    gpu.ask(2, [])
    lease = gpu.server.lease(2)
    held = [lease.hold(2, expert)[:3] for expert in range(4)]
    assert [any(row) for row in held] == [True, True, False, False]
    assert lease.demote(2, 6) == (0, 0)
    assert gpu.gets(2, [4, 5])
    assert all(gpu.file.holds(2, expert, held[expert]) for expert in (0, 1))
    lease.end()
    assert gpu.gets(2, [4, 5, 6, 7])


def test_a_prompt_can_take_the_slots_of_the_last_answer(gpu, file):
    assert gpu.gets(2, [0, 1, 2, 3])
    file.fetch_checked(gpu.store, 0, list(range(8)))
    assert gpu.gets(2, [0, 1, 2, 3])


def test_a_failure_is_answered_reported_once_and_recovered_from(gpu, file):
    os.truncate(file.path, 100)
    assert gpu.ask(2, [1, 2], [(3, 0, 0)]) == [[0, 0, 0]] * 2
    assert gpu.mailbox.failed[0] and not gpu.applied
    with pytest.raises(InferenceError, match="now has 100 bytes"):
        gpu.server.raise_failure()
    assert not gpu.mailbox.failed[0]
    file.restore()
    assert gpu.gets(2, [1, 2])
    gpu.server.raise_failure()


def test_a_request_that_fails_after_it_was_given_up_on_blames_no_later_one(gpu, file):
    os.truncate(file.path, 100)
    box = gpu.mailbox
    box.layer, box.fetch_count, box.posted = 2, 1, box.posted + 1
    gpu.server.abandon()
    gpu.server.wake()
    while box.assisted[0] != box.posted:
        time.sleep(0.001)
    gpu.server.raise_failure()
    gpu.ask(2, [1])
    with pytest.raises(InferenceError, match="now has 100 bytes"):
        gpu.server.raise_failure()


@pytest.mark.parametrize(("layer", "experts"), [(1, [0]), (0, [99]), (2, [0, 1, 2, 3, 4])])
def test_an_impossible_request_fails_and_does_not_hang(gpu, layer, experts):
    gpu.ask(layer, experts)
    with pytest.raises(InferenceError):
        gpu.server.raise_failure()
