"""What an Ollama Modelfile adds to a model's weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from headrace.checkpoint.textfiles import read_json, read_json_object, read_text
from headrace.errors import ModelError


@dataclass(frozen=True)
class Modelfile:
    system: str = ""  # for chats that bring none
    messages: tuple[dict[str, Any], ...] = ()  # that every chat starts with
    parameters: dict[str, Any] = field(default_factory=dict)
    template: str = ""  # in Go's syntax

    @classmethod
    def read(cls, layers: dict[str, Path]) -> "Modelfile":
        """`layers` has the model's blobs by their kinds."""
        kinds = "system", "messages", "params", "template"
        system, messages, parameters, template = map(layers.get, kinds)
        try:
            turns = msgspec.convert(read_json(messages) if messages else [], list[dict[str, Any]])
        except msgspec.ValidationError as error:
            raise ModelError(f"{messages} is not a list of messages: {error}.") from None
        return cls(
            read_text(system) if system else "",
            tuple(turns),
            read_json_object(parameters) if parameters else {},
            read_text(template) if template else "",
        )
