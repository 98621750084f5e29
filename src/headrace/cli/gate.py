"""`headrace gate`: one server against another, under the same closed-loop load."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.evidence import EXIT_LOSES, errors_are_invalid, parse_counts, present
from headrace.cli.options import tell
from headrace.errors import RequestError
from headrace.measure.environment import fingerprint
from headrace.measure.gate.client import Address, parse_address
from headrace.measure.gate.goldens import read_goldens, record_goldens
from headrace.measure.gate.judge import Gate
from headrace.measure.gate.prompts import file_prompts, synthetic_prompts
from headrace.measure.gate.records import GatePlan, GateTokens, Load, WithheldPrompts
from headrace.measure.gate.runner import run_gate
from headrace.measure.records import encode
from headrace.measure.scrub import scrub
from headrace.platform.output_files import create_text
from headrace.text import load_text


def _key(arm: str) -> Any:
    variable = f"HEADRACE_GATE_{arm}_KEY"
    return typer.Option(help=f"Server {arm}'s API key.", envvar=variable, show_default=False)


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The checkpoint that both serve.")],
    a: Annotated[str, typer.Option("--a", help="The baseline server.", metavar="URL")],
    b: Annotated[str | None, typer.Option("--b", help="The candidate.", metavar="URL")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the bundle.")] = None,
    goldens: Annotated[Path | None, typer.Option(help="Answers both must repeat.")] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Only record --goldens from server A.")
    ] = False,
    agreement: Annotated[
        float, typer.Option(help="The share of golden tokens to repeat.", min=0.5, max=1)
    ] = 0.9,
    prompts: Annotated[
        Path | None, typer.Option(help="A text, JSON Lines or ShareGPT file. Default: synthetic.")
    ] = None,
    prompt: Annotated[int, typer.Option(help="Most tokens in a prompt.", min=16)] = 1024,
    decode: Annotated[int, typer.Option(help="Tokens in a reply.", min=2)] = 128,
    concurrency: Annotated[
        str, typer.Option(help="Clients at once.", metavar="N[,N]")
    ] = "1,2,4,8,16,32",
    rounds: Annotated[int, typer.Option(help="Requests from each client in a run.", min=1)] = 2,
    repeats: Annotated[int, typer.Option(help="Interleaved repetitions.", min=3)] = 3,
    a_label: Annotated[str, typer.Option(help="Server A's build and options.")] = "",
    b_label: Annotated[str, typer.Option(help="Server B's build and options.")] = "",
    a_key: Annotated[str | None, _key("A")] = None,
    b_key: Annotated[str | None, _key("B")] = None,
) -> None:
    """Compare two OpenAI-compatible servers. Exit status: 0 B passes, 1 B loses, 2 invalid."""
    with errors_are_invalid():
        baseline = parse_address(a, a_key)
        if record:
            return _record(model, baseline, goldens)
        if b is None or out is None:
            raise RequestError("give both --b and --out, or --record")
        candidate = parse_address(b, b_key)
        load = Load(prompt, decode, parse_counts("--concurrency", concurrency), rounds, repeats)
        checkpoint = open_checkpoint(model)
        tokenizer = load_text(checkpoint).tokenizer
        count = max(load.concurrency) * rounds
        if prompts:
            frozen = file_prompts(tokenizer, prompts, count, prompt)
        else:
            frozen = synthetic_prompts(tokenizer, count, prompt)
        plan = GatePlan(
            model=fingerprint(checkpoint),
            server_a=scrub(a_label or baseline.url),
            server_b=scrub(b_label or candidate.url),
            prompt_source=scrub(prompts.name) if prompts else "synthetic prompts",
            load=load,
            least_agreement=agreement,
        )
        answers = read_goldens(goldens) if goldens else None
        if prompts:
            gate = Gate(plan, GateTokens([], answers, WithheldPrompts.of(frozen)))
        else:
            gate = Gate(plan, GateTokens(frozen, answers))
        summary = run_gate(gate, frozen, {"A": baseline, "B": candidate}, tokenizer, out, tell)
    present(summary, out)
    print(f"\nB {'loses' if summary.losses else 'passes'}.")
    raise typer.Exit(EXIT_LOSES if summary.losses else 0)


def _record(model: str, server: Address, path: Path | None) -> None:
    if path is None or path.exists():
        raise RequestError("--record needs a new file to write; name one with --goldens")
    checkpoint = open_checkpoint(model)
    tokenizer = load_text(checkpoint).tokenizer
    goldens = asyncio.run(record_goldens(server, tokenizer, fingerprint(checkpoint)))
    with create_text(path, "--goldens") as file:
        file.write(encode(goldens).decode())
    tell(f"Recorded {sum(len(case.ids) for case in goldens.cases)} tokens in {path}.")
