"""What speculative decoding costs and gains.

python -m benchmarks.engine.speculation steps MODEL --vram 8GiB   # any model, the yardstick too
python -m benchmarks.engine.speculation tasks MODEL               # a real chat model
python -m benchmarks.engine.speculation rounding MODEL            # likewise
"""

import statistics
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import numpy as np
import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.engine import load
from headrace.engine.requests import Request, Token
from headrace.frontend.options import chat_job
from headrace.frontend.processor import Processor
from headrace.frontend.stream import Stream
from headrace.measure.divergence import kl_divergence
from headrace.planner import EngineArgs
from headrace.text import load_text

WIDTHS = (1, 2, 3, 4)
MODES = ("off", "off again", "lookup", "auto")  # the second is the null control
CODE = '''def summarise(orders):
    """Return the total and the largest amount for each customer."""
    totals = {}
    largest = {}
    for order in orders:
        customer = order["customer"]
        amount = order["quantity"] * order["unit_price"]
        if order.get("refunded"):
            continue
        totals[customer] = totals.get(customer, 0) + amount
        largest[customer] = max(largest.get(customer, 0), amount)
    report = []
    for customer in sorted(totals):
        report.append({"customer": customer, "total": totals[customer], "top": largest[customer]})
    return report
'''
TASKS = {
    "copy and edit": f"Rename the variable `report` to `rows`. Reply with the code only.\n\n{CODE}",
    "free prose": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}

app = typer.Typer(add_completion=False)


def answer(engine, text, messages, options):
    (choice,) = Processor(text, engine.context).choices(chat_job(messages, False, options))
    return Stream(engine, choice).result()


def break_even(width, cost):
    """The acceptance rate p at which a step's 1 + p + ... + p^(width - 1) tokens pay for it."""
    rates = np.linspace(0, 1, 101)
    paying = rates[sum(rates**power for power in range(width)) >= cost]
    return f"{paying[0]:.0%}" if len(paying) else "never"


def draft_from(engine, reply, width):
    """Make steps of `width` tokens, whose drafts are right if the request is forced to `reply`."""

    def propose(room):
        ((generation, most),) = room.items()
        drafts = reply[generation.generated_tokens :][: min(most, width - 1)]
        return {generation: drafts} if drafts else {}

    engine.speculator.propose = propose


@app.command()
@with_engine_options
def steps(
    model: ModelArgument,
    engine_args: EngineArgs,
    prompt: int = 1024,
    decode: int = 240,
    repeats: int = 3,
) -> None:
    """Time steps of 1 to 4 tokens. Each run is forced along consecutive ids that no earlier run
    has used, and its drafts are those ids, so every step has the full width."""
    with load(open_checkpoint(model), replace(engine_args, speculate="lookup"), tell) as engine:
        ids = (token % engine.model.vocabulary_size for token in count(1024))

        def step_seconds(width):
            history = [next(ids) for _ in range(prompt + decode + 1)]
            forced = history[prompt:]
            draft_from(engine, forced, width)
            request = Request(history[:prompt], max_tokens=len(forced), forced=forced, reuse=False)
            *_, finished = engine.stream(request)
            return finished.stats.decode_seconds / (decode - finished.stats.accepted_tokens)

        _warm_up, *rounds = ([step_seconds(width) for width in WIDTHS] for _ in range(repeats + 1))
    seconds = np.median(rounds, axis=0)
    print("| Tokens in a step | ms | Against one token | Acceptance to break even |")
    print("|---|---|---|---|")
    for width, time in zip(WIDTHS, seconds, strict=True):
        cost = time / seconds[0]
        needed = break_even(width, cost) if width > 1 else ""
        print(f"| {width} | {time * 1e3:.2f} | {cost:.2f} | {needed} |")


@app.command()
@with_engine_options
def tasks(
    model: ModelArgument,
    engine_args: EngineArgs,
    only: str = "",
    max_tokens: int = 160,
    repeats: int = 8,
) -> None:
    """Decode speed of each mode on two tasks. The modes take turns, in a rotating order, after
    the prompt has filled the caches. A ratio is the median of the rounds', with their range.
    `--only` keeps the tasks whose name has that word."""
    checkpoint = open_checkpoint(model)
    text = load_text(checkpoint)
    options = {"max_tokens": max_tokens, "temperature": 0}
    print("| Task | Mode | Tokens/s | Against off | Drafts accepted | Same reply |")
    print("|---|---|---|---|---|---|")
    with ExitStack() as opened:
        engines = {
            mode: opened.enter_context(
                load(checkpoint, replace(engine_args, speculate=mode.split()[0]))
            )
            for mode in MODES
        }
        for task, question in TASKS.items():
            if only not in task:
                continue
            prompt = [{"role": "user", "content": question}]
            runs = {mode: [] for mode in MODES}
            for engine in engines.values():
                answer(engine, text, prompt, {"max_tokens": 1})
            for repeat in range(repeats):
                for mode in np.roll(MODES, repeat):
                    runs[mode].append(answer(engines[mode], text, prompt, options))
            for mode, replies in runs.items():
                pairs = list(zip(replies, runs["off"], strict=True))
                speed = statistics.median(reply.stats.decode_tok_s for reply in replies)
                ratios = [a.stats.decode_tok_s / b.stats.decode_tok_s for a, b in pairs]
                ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
                same = sum(a.token_ids == b.token_ids for a, b in pairs)
                last = replies[-1].stats
                print(
                    f"| {task} | {mode} | {speed:.1f} | {ratio} "
                    f"| {last.accepted_tokens} of {last.drafted_tokens} | {same} of {repeats} |",
                    flush=True,
                )


@app.command()
@with_engine_options
def rounding(model: ModelArgument, engine_args: EngineArgs, max_tokens: int = 160) -> None:
    """How far the logits of the widest steps are from those of plain ones, along one reply."""
    checkpoint = open_checkpoint(model)
    question = [{"role": "user", "content": TASKS["free prose"]}]
    prompt = load_text(checkpoint).chat.prompt(question, thinking=False).token_ids
    with load(checkpoint, replace(engine_args, speculate="lookup"), tell) as engine:

        def reply(known):
            draft_from(engine, known, max(WIDTHS))
            request = Request(
                prompt, max_tokens=max_tokens, forced=known, keep_logits=True, reuse=False
            )
            return [event for event in engine.stream(request) if isinstance(event, Token)]

        plain = reply([])
        pairs = list(zip(plain, reply([token.id for token in plain]), strict=True))
    divergence = statistics.mean(kl_divergence(a.logits, b.logits) for a, b in pairs)
    margins = [a.logits[a.id] - a.logits[b.drawn] for a, b in pairs if a.id != b.drawn]
    print(
        f"mean KL {divergence:.5f}; {len(margins)} of {len(pairs)} likeliest tokens differ, "
        f"and led by at most {max(margins, default=0):.2f} in the logits"
    )


if __name__ == "__main__":
    app()
