"""The model argument and the engine's options, declared once for every command."""

import copy
import functools
import inspect
import json
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer.models import OptionInfo

from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.planner.engine_args import PROMPT_CACHE_SIZE, parse_vram
from headrace.platform.output_files import require_new
from headrace.sizes import MIB, format_size, parse_size

MODEL_HELP = "A GGUF file, a safetensors folder, a hub id, hub-id:QUANT, or a listed name."
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]

ChatTemplateOption = Annotated[
    Path | None, typer.Option(help="A Jinja file to use in place of the model's chat template.")
]
RequestRamOption = Annotated[
    str | None,
    typer.Option(help="The part of --ram that `serve` sets aside for requests.", metavar="SIZE"),
]


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **settings)


def _tokens(given: str | int) -> int:
    """As model cards write a context, or as our own messages do."""
    count = re.fullmatch(r"(\d{1,3}(?:[, ]\d{3})+|\d[\d_]*) ?(k?)", str(given).strip().lower())
    if not (count and (tokens := int(re.sub(r"\D", "", count[1])))):
        raise typer.BadParameter(f"give a number of tokens, such as 32768 or 32k, not {given!r}")
    return tokens * (1024 if count[2] else 1)


def _args(
    device: Annotated[
        str,
        _option(
            "auto, cpu, cuda, or GPUs such as cuda:0,cuda:1. auto prefers a usable GPU.",
            metavar="DEVICE",
        ),
    ] = "auto",
    ram: Annotated[
        str | None,
        _option("Most memory to use, such as 8GiB. Default: what is free.", metavar="SIZE"),
    ] = None,
    vram: Annotated[
        str | None,
        _option(
            "Most memory on each GPU: 8GiB, or 8GiB,16GiB. Default: what is free.", metavar="SIZE"
        ),
    ] = None,
    threads: Annotated[
        int | None, _option("CPU threads. Default: the usable cores.", min=1)
    ] = None,
    context: Annotated[
        int | None,
        _option(
            "Tokens that all sequences share. Default: as trained, if it fits.",
            metavar="N",
            parser=_tokens,
        ),
    ] = None,
    chunk: Annotated[int | None, _option("Most prompt tokens in one kernel call.", min=1)] = None,
    exact: Annotated[
        bool, _option("Keep logits bit-identical whatever the expert cache holds.", "--exact")
    ] = False,
    kv_type: Annotated[
        Literal["f16", "q8"], _option("Encoding of the KV cache; q8 takes about half.")
    ] = "f16",
    cpu_share: Annotated[
        float | None,
        _option("Share of the GPU's misses the CPU computes. Default: calibrated.", min=0, max=1),
    ] = None,
    speculate: Annotated[
        Literal["off", "auto", "lookup", "mtp"],
        _option("Where speculative drafts come from; auto uses an MTP block where it pays."),
    ] = "auto",
    graph_dedup: Annotated[
        Literal["off", "exact", "coarse"], _option("Let similar CUDA graphs share an executable.")
    ] = "off",
    trace: Annotated[
        Path | None, _option("Record the CPU's use of experts, for `headrace simulate`.")
    ] = None,
    prompt_cache: Annotated[
        Path | None, _option("Keep prompts in this folder across restarts.", metavar="DIR")
    ] = None,
    prompt_cache_size: Annotated[
        str, _option("Most disk space for them.", metavar="SIZE")
    ] = format_size(PROMPT_CACHE_SIZE),
    lora: Annotated[
        str | None,
        _option("A LoRA adapter: a PEFT folder, its hub id, or a GGUF file.", metavar="PATH"),
    ] = None,
    image_tokens: Annotated[
        int | None,
        _option(
            "Most tokens for an image; 0 refuses images. Default: 1024 if RAM is spare.", min=0
        ),
    ] = None,
) -> EngineArgs:
    if trace:
        require_new(trace, "--trace")
    return EngineArgs(
        device=device,
        ram=None if ram is None else parse_size(ram),
        vram=parse_vram(vram),
        threads=threads,
        context=context,
        chunk=chunk,
        exact=exact,
        kv_type=kv_type,
        cpu_share=cpu_share,
        speculate=speculate,
        graph_dedup=graph_dedup,
        trace=trace,
        lora=lora,
        image_tokens=image_tokens,
        prompt_cache=prompt_cache,
        prompt_cache_size=parse_size(prompt_cache_size),
    )


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `engine_args: EngineArgs` parameter by the engine's options."""
    engine_parameters = inspect.signature(_args).parameters
    own_parameters = dict(inspect.signature(command, eval_str=True).parameters)
    del own_parameters["engine_args"]
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*own_parameters.values(), *engine_parameters.values())
    ]

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        engine_args = _args(**{name: arguments.pop(name) for name in engine_parameters})
        command(engine_args=engine_args, **arguments)

    return _declared(expanded, parameters)


def ignoring_options_of(
    other: Callable[..., None],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Let a command take another's command line, and pass over the options that it lacks."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters
        parameters = list(own.values())
        for name, parameter in inspect.signature(other).parameters.items():
            kind, option = get_args(parameter.annotation)
            if name not in own and isinstance(option, OptionInfo):
                hidden = copy.copy(option)
                hidden.hidden, hidden.envvar = True, None
                parameters.append(parameter.replace(annotation=Annotated[kind, hidden]))

        @functools.wraps(command)
        def widened(**arguments: Any) -> None:
            command(**{name: arguments[name] for name in own})

        return _declared(widened, parameters)

    return decorate


def _declared(
    command: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def parse_engine_options(line: str) -> EngineArgs:
    """Read options as typed on a command line, such as "--vram 8GiB --cpu-share 0"."""
    parser = typer.Typer(add_completion=False)
    parser.command(add_help_option=False)(_args)
    try:
        engine_args: EngineArgs = parser(shlex.split(line), standalone_mode=False)
    except RequestError:
        raise
    except (ValueError, typer.TyperException) as error:
        reason = error.format_message() if isinstance(error, typer.TyperException) else error
        raise RequestError(f"Cannot read the engine options {line!r}: {reason}") from error
    return engine_args


def parse_sampling(given: list[str]) -> dict[str, Any]:
    """Read the NAME=VALUE settings of `--sampling`."""
    from headrace.engine.requests import SamplingParams
    from headrace.frontend.sampling import sampling_for

    names = sorted({"max_tokens", *(one.name for one in fields(SamplingParams))} - {"logit_bias"})
    defaults = {}
    for setting in given:
        name, _, value = setting.partition("=")
        if (name := name.strip().replace("-", "_")) not in names:
            raise RequestError(f"--sampling has no {name!r}; use one of {', '.join(names)}.")
        try:
            defaults[name] = _typed_value(value)
        except ValueError:
            raise RequestError(f"--sampling needs a number, as in {name}=1.") from None
    if not (isinstance(limit := defaults.get("max_tokens", 1), int) and limit > 0):
        raise RequestError(f"max_tokens must be a whole number from 1 up, not {limit!r}.")
    sampling_for(defaults | {"max_tokens": None}, {}, greedy=False)
    return defaults


def _typed_value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return float(text)  # such as .6


def parse_request_ram(given: str | None) -> int | None:
    if given is None:
        return None
    if (nbytes := parse_size(given)) < MIB:
        raise RequestError(f"--request-ram {given} holds no request. Give a size such as 64MiB.")
    return nbytes


def tell(line: str) -> None:
    """Say something to the user, apart from the command's output."""
    print(line, file=sys.stderr, flush=True)
