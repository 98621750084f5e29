"""`headrace run`: answer one prompt, or chat."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.checkpoint.textfiles import MAX_BYTES, decode_text, read_text
from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.cli.reply import ReplyPrinter
from headrace.engine import load
from headrace.errors import RequestError
from headrace.frontend.completion import Completion
from headrace.frontend.prompting import Options, open_stream, raw_prompt, sampling_for
from headrace.planner import EngineArgs
from headrace.planner.preflight import open_to_run
from headrace.text import ChatPrompt, load_text

Messages = list[dict[str, str]]


def _sampling(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="SamplingParams", **settings)


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="In quotes. Without one: standard input if it is piped, else a chat.",
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="Read text from this file, or - for standard input. PROMPT follows it."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons first. Default: its own.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    max_tokens: Annotated[
        int | None, _sampling("Longest reply. Default: what the context holds.", min=1)
    ] = None,
    temperature: Annotated[
        float | None, _sampling("0 is greedy. Default: the model's, else 0.")
    ] = None,
    top_k: Annotated[int | None, _sampling("Keep the likeliest K tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this mass.")] = None,
    min_p: Annotated[
        float | None, _sampling("Drop tokens below this fraction of the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, _sampling("Above 1, discourages tokens of the prompt and reply.")
    ] = None,
    presence_penalty: Annotated[
        float | None, _sampling("Taken from the logit of each token already in the reply.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _sampling("The same, once for each time it occurs.")
    ] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("End the reply at this text; repeatable.")] = None,
    ignore_eos: Annotated[
        bool, _sampling("Go on past the model's end of reply.", "--ignore-eos")
    ] = False,
) -> None:
    """Answer a prompt, or chat."""
    options = Options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
    )
    if raw and (system is not None or thinking is not None):
        raise RequestError("--system and --thinking need the chat template; drop them or --raw.")
    question = _question(prompt, file, raw)

    checkpoint = open_to_run(model, engine_args)
    text = load_text(checkpoint)
    if not raw and text.has_tokenizer and not text.has_chat:
        raise RequestError(f"{checkpoint.name} has no chat template; add --raw to continue a text.")
    opening = [] if system is None else [{"role": "system", "content": system}]

    def render(messages: Messages) -> ChatPrompt:
        if raw:
            return raw_prompt(text, "".join(message["content"] for message in messages))
        return text.chat.prompt([*opening, *messages], thinking=thinking)

    # Whatever can be refused is refused before the weights load.
    sampling_for(text, options)
    first = render([{"role": "user", "content": question or "?"}])

    with load(checkpoint, engine_args, tell, prompt_tokens=len(first.token_ids)) as engine:

        def answer(prompt: ChatPrompt) -> Completion:
            printer = ReplyPrinter(engine, as_json)
            return printer.show(open_stream(engine, text, prompt, options, printer.show_progress))

        if question is None:
            _chat(lambda messages: answer(render(messages)))
        else:
            answer(first)


def _question(prompt: str | None, file: Path | None, raw: bool) -> str | None:
    """None starts a chat."""
    parts = []
    if file is not None or (prompt is None and not (sys.stdin and sys.stdin.isatty())):
        document = _read_document(file)
        # A raw prompt loses only the line ending that editors add.
        parts.append(document.removesuffix("\n") if raw else document.lstrip("\n").rstrip())
    if prompt is not None:
        if not prompt or not (raw or prompt.strip()):
            raise RequestError("The prompt is empty; type one, or leave it out to chat.")
        parts.append(prompt)
    return "\n\n".join(parts) or None


def _read_document(file: Path | None) -> str:
    if file is None or file == Path("-"):
        source = "Standard input"
        data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        document = decode_text(data, source, RequestError)
    else:
        source, document = str(file), read_text(file.expanduser(), RequestError)
    if "\0" in document:
        raise RequestError(f"{source} holds binary data; give plain text.")
    if not document.strip():
        raise RequestError(f"{source} is empty; give some text as the prompt.")
    return document


def _chat(answer: Callable[[Messages], Completion]) -> None:
    with suppress(ImportError):
        import readline  # gives input() history and line editing

        # Otherwise each line of a pasted text would be sent as a message of its own.
        readline.parse_and_bind("set enable-bracketed-paste on")

    tell("Type a message. /reset forgets the conversation, Ctrl-C stops a reply, Ctrl-D quits.")
    messages: Messages = []
    while True:
        try:
            line = input("> ")
        except EOFError:
            tell("")
            return
        if line.strip() == "/reset":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": answer(asked).text}]
            except KeyboardInterrupt:
                tell("Stopped. That exchange is forgotten.")
            except RequestError as error:
                tell(f"headrace: {error} /reset starts afresh.")
