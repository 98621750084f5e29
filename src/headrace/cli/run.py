"""`headrace run`: answer one prompt, or chat."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from headrace.cli.inputs import read_grammar, read_question, read_schema
from headrace.cli.options import ChatTemplateOption, ModelArgument, with_engine_options
from headrace.cli.reply import ReplyPrinter
from headrace.engine import load
from headrace.errors import InferenceError, PromptTooLongError, RequestError
from headrace.frontend.history import Messages
from headrace.frontend.images import ImageReader
from headrace.frontend.job import Job
from headrace.frontend.options import ChatOptions, Options, chat_job, text_job
from headrace.frontend.processor import Processor
from headrace.models import Model, build_model
from headrace.planner import EngineArgs, Plan, make_plan, probe_machine
from headrace.planner.engine_args import IMAGE_TOKENS
from headrace.planner.needs import USUAL_CONTEXT
from headrace.planner.preflight import open_to_run
from headrace.text import load_text


def _sampling(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Sampling", **settings)


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="In quotes. Piped text goes before it. With no text at all: a chat.",
        ),
    ] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option(help="Put this file's text before PROMPT; repeatable. - is standard input."),
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="Show the model this image first; repeatable.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons first. Default: its own.")
    ] = None,
    chat_template: ChatTemplateOption = None,
    json_schema: Annotated[
        str | None,
        typer.Option(help="Reply in JSON that fits this schema, or the one in this file."),
    ] = None,
    grammar: Annotated[
        str | None, typer.Option(help="Follow this GBNF or Lark grammar, or the one in this file.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only the reply.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    max_tokens: Annotated[
        int | None, _sampling("Longest reply. Default: the model's, else the context.", min=1)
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
    repeat_last_n: Annotated[
        int | None, _sampling("Penalties look back this many tokens; -1 is all.")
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
        repeat_last_n=repeat_last_n,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
        response_format=None if json_schema is None else read_schema(json_schema),
        grammar=None if grammar is None else read_grammar(grammar),
    )
    if sys.stdout is None:
        raise RequestError("Standard output is closed, so the reply has nowhere to go.")
    if raw and (system is not None or thinking is not None or chat_template or image):
        raise RequestError(
            "--system, --thinking, --chat-template and --image have no meaning with --raw."
        )
    printer = ReplyPrinter(as_json, quiet)
    question = read_question(prompt, file or [], raw, printer.note)
    if image and question is None:
        raise RequestError("--image needs a PROMPT to go with it.")
    if engine_args.image_tokens is None:
        engine_args = replace(engine_args, image_tokens=IMAGE_TOKENS if image else 0)

    checkpoint = open_to_run(model, engine_args)
    text = load_text(checkpoint, chat_template)
    if not raw and text.has_tokenizer and not text.has_chat:
        raise RequestError(
            f"{checkpoint.name} has no chat template; give one with --chat-template FILE, "
            "or add --raw to continue a text."
        )
    opening = [] if system is None else [{"role": "system", "content": system}]

    def job_for(messages: Messages) -> Job:
        if raw:
            return text_job("".join(message["content"] for message in messages), options)
        chat_options = cast(ChatOptions, {**options, "truncate": question is None})
        return chat_job([*opening, *messages], thinking, chat_options)

    def planned() -> tuple[Model, Plan]:
        traced = build_model(checkpoint)
        return traced, make_plan(traced, probe_machine(engine_args), engine_args)

    # Whatever can be refused is refused before the weights load.
    if engine_args.ram:
        text.grammar_bytes = min(text.grammar_bytes, engine_args.ram // 16)
    content: object = question or "?"
    if image:
        reader = ImageReader.of(*planned(), text, opens_files=True)
        content = [*map(reader.read, image), {"type": "text", "text": question}]
    job = job_for([{"role": "user", "content": content}])
    try:
        (first,) = Processor(text, engine_args.context or USUAL_CONTEXT).choices(job)
    except PromptTooLongError:  # only now is a plan worth its time
        traced, plan = planned()
        (first,) = Processor(text, min(plan.capacity.context, traced.trained_context)).choices(job)
    if question is None:
        from headrace.cli.chat import TerminalChat  # its libraries count against --ram

        text.tokenizer.prepare()  # so does the table that a long chat would build later
        chat = TerminalChat(printer, markdown=not (raw or as_json or json_schema or grammar))

    length = len(first.request.prompt)
    with load(checkpoint, engine_args, printer.note, prompt_tokens=length) as engine:
        if question is None:
            processor = Processor(text, engine.context)
            chat.run(lambda said: printer.show(engine, processor.choices(job_for(said))[0]))
        elif printer.show(engine, first).finish_reason == "length" and (json_schema or grammar):
            raise InferenceError(
                "The reply was cut short, so it may not fit its format. "
                "Raise --max-tokens or --context."
            )
