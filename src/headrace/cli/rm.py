"""`headrace rm`: delete downloaded models."""

from typing import Annotated

import typer

from headrace.checkpoint.hub.names import parse_name
from headrace.cli.options import tell
from headrace.errors import ModelError
from headrace.sizes import format_size


def command(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="As `headrace list` names them.")
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Every quantisation and revision of the repository.")
    ] = False,
) -> None:
    """Delete models from the Hugging Face cache, which other programs share."""
    from headrace.checkpoint.hub.inventory import remove  # its client is slow to import

    for model in models:
        name = parse_name(model)
        if name is None:
            raise ModelError(
                f"{model!r} is not a hub id. Only downloads are deleted: remove a file yourself, "
                "and a model of Ollama or LM Studio in that program."
            )
        freed = remove(name, everything=everything)
        tell(f"Deleted {name.repo if everything else name}, which frees {format_size(freed)}.")
