"""`headrace list`: the models on this machine, by the names that run them."""

import json
from typing import Annotated, Any

import typer

from headrace.checkpoint.other_tools import stored_models
from headrace.cli.columns import columns
from headrace.cli.options import tell
from headrace.sizes import format_size

VERSION = 1


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List downloaded models, with those that Ollama and LM Studio have stored."""
    from headrace.checkpoint.hub.inventory import cached_models  # its client is slow to import

    models: list[dict[str, Any]] = [
        {"name": str(model.name), "nbytes": model.nbytes, "complete": model.complete}
        for model in cached_models(tell)
    ]
    models += [
        {"name": one.name, "nbytes": one.nbytes, "complete": True} for one in stored_models()
    ]
    if as_json:
        print(json.dumps({"version": VERSION, "models": models}))
    elif models:
        rows = [
            (one["name"], format_size(one["nbytes"]), "" if one["complete"] else "unfinished")
            for one in models
        ]
        print(columns([("MODEL", "Size", ""), *rows]))
    else:
        tell("No model is stored here. `headrace pull HUB-ID` downloads one.")
