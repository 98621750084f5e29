import sys
from dataclasses import replace
from itertools import accumulate, product

import numpy as np
import pytest
from support.engines import ask, ask_all
from support.scripted import ScriptedEngine
from support.tiny_models import quick_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.engine import load
from headrace.engine.requests import PromptScores, Request
from headrace.planner import EngineArgs
from headrace.text import ChatPrompt, load_text

# As Qwen3.6 does, it opens the reply's reasoning and drops that of earlier replies.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
REPLY = random_tokens(8)


def scripted(**options):
    return ScriptedEngine(lambda prompt: [1, 2, 3], 256, **options)


def cached(engine, prompt, **options):
    return ask(engine, Request(prompt, max_tokens=3, **options)).stats.cached_tokens


def prose(length, seed):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghij "), length))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    lean = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
    lean["max_position_embeddings"] = 8192
    return open_checkpoint(quick_model(folder, chat_template=THINKING_TEMPLATE, **lean))


def run_and_compare(checkpoint, prompts, **options):
    """How many tokens of each prompt one engine computes, each checked against a fresh engine."""
    engine_args = EngineArgs(device="cpu", context=8192, threads=1, **options)
    computed = []
    with load(checkpoint, engine_args) as warm:
        for prompt in prompts:
            request = Request(
                prompt.token_ids, max_tokens=8, forced=REPLY, logprobs=0, snapshots=prompt.snapshots
            )
            reply = ask(warm, request)
            computed.append(len(prompt.token_ids) - reply.stats.cached_tokens)
            if reply.stats.cached_tokens:
                with load(checkpoint, engine_args) as cold:
                    assert logprobs(reply) == pytest.approx(logprobs(ask(cold, request)), abs=0.01)
    return computed


def logprobs(reply):
    return [token.logprobs.logprob for token in reply.tokens]


def test_a_long_conversation_costs_only_its_last_exchange(checkpoint):
    system = {"role": "system", "content": prose(2000, 0)}
    roles = ["user", "assistant"] * 3
    turns = [{"role": role, "content": prose(400, seed)} for seed, role in enumerate(roles, 1)]
    follow_up, edited = ({"role": "user", "content": prose(50, seed)} for seed in (10, 11))
    conversations = [turns[:-1], [*turns, follow_up], [*turns, edited], [follow_up]]
    chat = load_text(checkpoint).chat
    prompts = [chat.prompt([system, *messages]) for messages in conversations]
    opening, followed, after_edit, new_conversation = run_and_compare(checkpoint, prompts)
    assert opening > 4000
    assert followed <= 400 + 50 + 64
    assert after_edit <= 50 + 64
    assert new_conversation <= 50 + 64


def test_the_cache_does_not_change_results(checkpoint):
    first = random_tokens(300, seed=1)
    half_shared, third = (first[:150] + random_tokens(100, seed) for seed in (2, 3))
    longer = first + REPLY + random_tokens(30, seed=4)
    prompts = map(ChatPrompt, [first, half_shared, first, longer, third])
    assert run_and_compare(checkpoint, prompts, spare_states=8) == [300, 250, 1, 31, 100]


def test_an_attention_model_resumes_at_any_token():
    prompt = random_tokens(200)
    with scripted() as engine:
        assert cached(engine, prompt) == 0
        assert [cached(engine, [*prompt[:n], 0, 0]) for n in (5, 64, 131)] == [5, 64, 131]
        assert cached(engine, prompt) == 199


@pytest.mark.parametrize("hybrid", [False, True])
def test_requests_that_arrive_together_share_one_prefill(hybrid):
    with scripted(hybrid=hybrid) as engine:
        replies = ask_all(engine, [Request(random_tokens(1000), max_tokens=3)] * 4)
    assert [reply.stats.cached_tokens for reply in replies] == [0, 999, 999, 999]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("length", [40, 200])
def test_only_requests_with_the_same_salt_share_a_prefix(hybrid, length):
    with scripted(hybrid=hybrid) as engine:
        prompt = random_tokens(length)
        counts = [cached(engine, prompt, cache_salt=salt) for salt in ("a", "b", "", "a", "")]
        assert counts == [0, 0, 0, length - 1, length - 1]


def test_without_reuse_the_cache_is_neither_read_nor_filled():
    with scripted(hybrid=True) as engine:
        prompt = random_tokens(200)
        counts = [cached(engine, prompt, reuse=reuse) for reuse in (False, True, False, True)]
        assert counts == [0, 0, 0, 199]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    old, favourite, new = (random_tokens(250, seed) for seed in range(3))
    with scripted(context=640) as engine:
        for prompt in (favourite, old, favourite, new):
            cached(engine, prompt)
        assert cached(engine, favourite) == 249
        assert 0 < cached(engine, old) <= 128


def test_a_shared_system_prompt_outlives_each_turns_snapshots():
    system = random_tokens(500)
    with scripted(hybrid=True, sequences=1, state_slots=5) as engine:
        conversation = system
        for turn in range(10):
            asked = conversation + random_tokens(100, turn + 1)
            hints = [len(system), len(conversation), len(asked)]
            reused = cached(engine, [*asked, 9, 9], snapshots=hints)
            assert reused == (len(conversation) - 40 if turn else 0)
            conversation = asked + random_tokens(40, turn + 100)
        assert cached(engine, system + random_tokens(50, 99)) == len(system)


@pytest.mark.parametrize("keeps_reply", [False, True])
@pytest.mark.parametrize(("slots", "ram_slots"), [(65, 0), (5, 60), (5, 16)])
def test_sixteen_chats_that_take_turns_stay_cached(slots, ram_slots, keeps_reply):
    """A template that drops the reasoning does not keep the reply as it was generated."""
    system = random_tokens(100)
    chats, asked = [system] * 16, [[]] * 16
    sizes = {"context": 16384, "state_slots": slots, "ram_state_slots": ram_slots}
    with scripted(hybrid=True, sequences=1, **sizes) as engine:
        for turn, chat in product(range(5), range(16)):
            before = asked[chat]
            asked[chat] = chats[chat] + [chat] + random_tokens(60, 100 * turn + chat)
            hints = [len(system), len(chats[chat]), len(asked[chat])]
            reused = cached(engine, [*asked[chat], 9, 9], snapshots=hints)
            assert reused >= (len(before) if turn else len(system) * (chat > 0))
            chats[chat] = asked[chat] + ([9, 9, 1, 2, 3] if keeps_reply else [5] * 20)


def test_one_chat_moves_no_snapshot_to_ram(monkeypatch):
    with scripted(hybrid=True, sequences=1, state_slots=5, ram_state_slots=8) as engine:
        targets, copy = [], engine.runner.states.copy
        monkeypatch.setattr(
            engine.runner.states, "copy", lambda a, b: (targets.append(b), copy(a, b))
        )
        chat = random_tokens(100)
        for turn in range(10):
            asked = chat + random_tokens(60, turn)
            cached(engine, [*asked, 9, 9], snapshots=[100, len(chat), len(asked)])
            chat = asked + [5] * 20
    assert max(targets) < 5


@pytest.mark.parametrize("hybrid", [False, True])
def test_the_choices_of_a_question_score_their_context_once(hybrid):
    def scores(reply):
        events = [event for event in reply.events if isinstance(event, PromptScores)]
        assert [event.start for event in events] == [
            *accumulate([1, *(len(event.logprobs) for event in events[:-1])])
        ]
        return [logprobs for event in events for logprobs in event.logprobs]

    def logits_after(history):
        return np.random.default_rng(history[-9:]).standard_normal(256, np.float32)

    context = random_tokens(300)
    prompts = [context + [choice] * 3 for choice in (1, 2, 3, 3, 4)]
    with scripted(hybrid=hybrid) as engine:
        engine.backend.logits_after, reused = logits_after, []
        for prompt, alternatives in zip(prompts, (2, 2, 2, 0, 3), strict=True):
            request = Request(prompt, max_tokens=0, prompt_logprobs=alternatives)
            reply = ask(engine, request)
            assert scores(reply) == scores(ask(engine, replace(request, reuse=False)))
            reused.append(reply.stats.cached_tokens)
    assert reused == ([0, 0, 299, 299, 0] if hybrid else [0, 299, 299, 302, 0])


def python_calls(conversations, length):
    """Work counted in calls on the engine's thread, which unlike time is the same every run."""
    calls = 0

    def tally(frame, event, argument):
        nonlocal calls
        calls += 1

    context = 2 * conversations * (length + 128)
    with scripted(
        hybrid=True, context=context, state_slots=2 * conversations, pass_tokens=context
    ) as engine:
        engine.backend.before = lambda kind: sys.setprofile(tally)
        for extra in ([], [1, 2, 3, 4]):
            prompts = [random_tokens(length, seed) + extra for seed in range(conversations)]
            ask_all(engine, [Request(prompt, max_tokens=3) for prompt in prompts])
    return calls


def test_work_grows_in_step_with_length_and_with_conversations():
    usual = python_calls(conversations=8, length=300)
    assert python_calls(conversations=80, length=300) < 11 * usual
    assert python_calls(conversations=8, length=3000) < 11 * usual
