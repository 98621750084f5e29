"""What replicas need apart from Ray: the conversation of a request, slow readers, and budgets."""

import asyncio
import sys

import pytest

from headrace.cli.main import main
from headrace.planner import EngineArgs, Machine
from headrace.platform.gpus import Gpu
from headrace.platform.memory import Memory
from headrace.platform.processors import Processors
from headrace.server.replicas import calls, shares
from headrace.server.replicas.affinity import Sessions
from headrace.sizes import GIB, MIB

CARD = Gpu("Card", 20 * GIB, 24 * GIB, (8, 9))
MACHINE = Machine(Memory(64 * GIB, 60 * GIB), Processors(16, 8), gpus=(CARD,))
LATER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (
            {"messages": [system("9:00"), user("A")]},
            {"messages": [system("9:01"), user("A"), *LATER]},
        ),
        (
            {"messages": [user([{"type": "text", "text": "A", "cache_control": {}}])]},
            {"messages": [user("A"), *LATER]},
        ),
        ({"input": "A"}, {"input": [user([{"type": "input_text", "text": "A"}]), *LATER]}),
        ({"prompt": "A" * 3000}, {"prompt": "A" * 3000 + "more"}),
        ({"prompt": [7] * 3000}, {"prompt": [7] * 3000 + [8]}),
    ],
)
def test_the_turns_of_a_conversation_share_a_session_and_others_do_not(first, later):
    of = Sessions(MIB).of
    assert of("key", first) == of("key", later) != of("another key", later)
    assert of("key", first) != of("key", {"messages": [system("9:00"), user("B")]})


def test_a_response_is_continued_where_it_was_stored():
    sessions, follow_up = Sessions(MIB), {"previous_response_id": "resp_12", "input": "Why?"}
    assert not sessions.note_response("key", "its session", b" ")
    assert sessions.note_response("key", "its session", b'data: {"response":{"id":"resp_12",')
    assert sessions.of("key", follow_up) == "its session" != sessions.of("another key", follow_up)


@pytest.mark.parametrize(
    "body",
    [{}, {"messages": 3}, {"messages": [1, user([None])]}, {"input": [[1]]}, {"prompt": {"a": 1}}],
)
def test_a_body_without_a_conversation_goes_to_any_replica(body):
    sessions = Sessions(MIB)
    assert sessions.of("", body) != sessions.of("", body)


@pytest.mark.parametrize("leaves", [False, True])
def test_a_reply_waits_for_its_reader_even_if_a_receipt_is_lost(monkeypatch, leaves):
    monkeypatch.setattr(calls, "_RETRY_SECONDS", 0)
    parts = [{"body": bytes([n]) * 10_000} for n in range(100)]

    async def scenario():
        reply, receipts, carried = calls.Reply(), calls.Receipts(), asyncio.Queue()
        ended, lost = asyncio.Event(), []

        async def app(scope, receive, send):
            for part in parts:
                await send(part)
            ended.set()

        async def carry():  # as Ray does, whether or not anyone reads
            async for messages in reply.messages(app, calls.Call("POST", "/", [])):
                for message in messages:
                    carried.put_nowait(message)

        async def acknowledge(nbytes):
            if lost:
                reply.acknowledge(nbytes)
            lost.append(nbytes)
            return len(lost) > 1

        tasks = [asyncio.create_task(one) for one in (carry(), receipts.keep_sending(acknowledge))]
        for _ in range(500):
            await asyncio.sleep(0)
        assert carried.qsize() == calls.MOST_UNREAD_BYTES // 10_000 + 1
        if leaves:
            tasks[0].cancel()
        else:
            for part in parts:
                assert await carried.get() == part
                receipts.count(part)
        await ended.wait()

    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("asked", [{}, {"ram": 40 * GIB, "vram": 16 * GIB}])
def test_replicas_on_one_machine_take_no_more_together_than_is_free(asked):
    said = []
    each = shares.on_one_machine(EngineArgs(**asked), 4, MACHINE, 1, said.append)
    assert 50 * GIB < 4 * each.ram < 60 * GIB and 19 * GIB < 4 * each.vram <= 20 * GIB
    assert (each.threads, len(said)) == (2, len(asked))
    assert shares.placement(each, 4, 1, local=True)["ray_actor_options"]["num_gpus"] == 0.25


def test_in_a_cluster_replicas_share_only_what_they_have_a_budget_of():
    alone = shares.placement(EngineArgs(), 4, 2, local=False)
    assert (alone["max_replicas_per_node"], alone["ray_actor_options"]["num_gpus"]) == (1, 1)
    sharing = shares.placement(EngineArgs(ram=GIB, vram=GIB, threads=3), 4, 2, local=False)
    assert sharing == {"ray_actor_options": {"num_cpus": 3, "num_gpus": 0.5, "memory": GIB}}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["b", "--replicas", "2"], "takes one model"),
        (["--ray-address", "127.0.0.1:1"], "needs --replicas"),
        (["--replicas", "2", "--ray-address", "auto"], "HOST:PORT"),
        (["--replicas", "2", "--port", "0"], "headrace[ray]"),
    ],
)
def test_what_replicas_cannot_do_is_refused(options, said, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SystemExit):
        main(["serve", "a", *options])
    assert said in capsys.readouterr().err
