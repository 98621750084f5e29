"""A function that the model may call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False  # arguments must follow the schema even when the call is voluntary
    deferred: bool = False  # left out of the prompt until a message refers to it

    @property
    def declaration(self) -> dict[str, Any]:
        """In OpenAI's form, which templates expect."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}
