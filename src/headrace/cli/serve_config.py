"""The file of `serve --config`: each model's name, and the options that are its own."""

import json
import os
import shlex
import tomllib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from headrace.checkpoint.textfiles import read_text
from headrace.cli.options import parse_engine_options, parse_request_ram, parse_sampling
from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.server.budget import with_request_ram
from headrace.server.launch import ModelArgs
from headrace.sizes import format_size

VERSION = 1


class _Entry(BaseModel):
    """Its other keys are the engine's options."""

    model_config = ConfigDict(extra="allow", str_strip_whitespace=True, coerce_numbers_to_str=True)

    model: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")
    max_sequences: int | None = Field(None, ge=1)
    request_ram: str | None = None
    chat_template: str | None = None
    sampling: dict[str, int | float] = Field(default_factory=dict)
    thinking: bool | None = None
    idle_seconds: float | None = Field(None, ge=0)


def read_config(path: Path, defaults: ModelArgs, request_ram: str | None) -> list[ModelArgs]:
    """`defaults` and `request_ram` are the command line's options."""
    text = read_text(path, RequestError)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid TOML: {error}.") from None
    if str(version := document.pop("version", VERSION)) != str(VERSION):
        raise RequestError(f"{path} has version {version!r}; this Headrace reads {VERSION}.")
    tables = document.pop("models", None)
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise RequestError(f"{path} lists no model. Begin each with a line that says [[models]].")
    for key in document:
        raise RequestError(f"{path} has {key!r} outside [[models]]. Give it on the command line.")
    models = []
    for number, table in enumerate(tables, 1):
        try:
            models.append(
                _model({"request_ram": request_ram} | table, path.absolute().parent, defaults)
            )
        except RequestError as error:
            raise RequestError(f"{path}, model {number}: {error}") from None
    return models


def _model(table: dict[str, Any], folder: Path, defaults: ModelArgs) -> ModelArgs:
    try:
        entry = _Entry.model_validate({key.replace("-", "_"): one for key, one in table.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg']}.") from None
    own = entry.model_extra or {}
    engine_args = _engine_args(own, defaults.engine_args)
    sampling = parse_sampling([f"{name}={json.dumps(one)}" for name, one in entry.sampling.items()])
    settings = replace(defaults.settings, sampling={**defaults.settings.sampling, **sampling})
    settings = with_request_ram(settings, parse_request_ram(entry.request_ram), engine_args)
    if entry.thinking is not None:
        settings = replace(settings, thinking=entry.thinking)
    if lora := own.get("lora"):
        engine_args = replace(engine_args, lora=_path_or_name(folder, str(lora)))
    if cache := own.get("prompt_cache"):
        engine_args = replace(engine_args, prompt_cache=folder / os.path.expanduser(str(cache)))
    template = entry.chat_template and folder / os.path.expanduser(entry.chat_template)
    return ModelArgs(
        _path_or_name(folder, entry.model),
        replace(engine_args, sequences=entry.max_sequences or engine_args.sequences),
        settings,
        template or defaults.chat_template,
        entry.name,
        defaults.idle_seconds if entry.idle_seconds is None else entry.idle_seconds,
    )


def _path_or_name(folder: Path, given: str) -> str:
    beside = folder / os.path.expanduser(given)
    return str(beside) if os.path.exists(beside) else given


def _engine_args(options: dict[str, Any], totals: EngineArgs) -> EngineArgs:
    words = []
    for key, value in options.items():
        if key not in (field.name for field in fields(EngineArgs)):
            raise RequestError(f"a model has no option {key!r}.")
        flag = "--" + key.replace("_", "-")
        if key in ("device", "vram") and isinstance(value, list):
            value = ",".join(map(str, value))
        if not (isinstance(value, bool) and isinstance(getattr(totals, key), bool)):
            words.append(f"{flag}={value}")
        elif value:
            words.append(flag)
    if "vram" in options and "device" not in options and totals.device != "cpu":
        words.append(f"--device={totals.device}")  # which says how many sizes there may be
    parsed = parse_engine_options(shlex.join(words))
    own = {key: getattr(parsed, key) for key in options}
    if totals.ram and own.get("ram", 0) > totals.ram:
        raise RequestError(f"its ram is more than all models' --ram {format_size(totals.ram)}.")
    for ordinal in parsed.ordinals:
        if (total := totals.vram_on(ordinal)) and (parsed.vram_on(ordinal) or 0) > total:
            raise RequestError(f"its vram is more than all models' --vram {format_size(total)}.")
    if "device" in own and "vram" not in own:
        own["vram"] = _inherited_vram(parsed.ordinals, totals)
    return replace(totals, **own)


def _inherited_vram(ordinals: tuple[int, ...], totals: EngineArgs) -> tuple[int, ...] | None:
    """All that the models may have of these GPUs."""
    sizes = []
    for ordinal in ordinals if totals.vram else ():
        if not (total := totals.vram_on(ordinal)):
            raise RequestError(f"--vram has no size for its cuda:{ordinal}; add it to --device.")
        sizes.append(total // ordinals.count(ordinal))
    return tuple(sizes) or None
