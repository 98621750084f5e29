"""What the operator chooses, and the fixed limits on what a client may send."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.sizes import MIB

MAX_BODY_BYTES = 32 * MIB
MAX_IMAGES = 256
MAX_JSON_DEPTH = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_CONNECTIONS = 1024

LEAST_REQUEST_RAM, USUAL_REQUEST_RAM, AMPLE_REQUEST_RAM = 16 * MIB, 64 * MIB, 256 * MIB

SEQUENCES = 4  # requests that generate at once
IDLE_SECONDS = 900  # after which a supervisor unloads a model, and its prompt cache with it

AGENT_CONTEXT = 32_768  # coding agents' first requests nearly fill this


@dataclass(frozen=True)
class Settings:
    api_keys: frozenset[str] = frozenset()  # each has a prompt cache of its own
    allowed_hosts: frozenset[str] = frozenset()  # besides localhost and IP addresses
    allowed_origins: frozenset[str] = frozenset()
    request_ram: int = AMPLE_REQUEST_RAM
    least_request_ram: int | None = None  # to which it may shrink so that the model fits
    sampling: Mapping[str, Any] = field(default_factory=dict)  # in place of the model's defaults
    thinking: bool | None = None
    unloads: bool = False  # a supervisor ends this server when it is not wanted
    keep_alive_seconds: float = 5.0
    drain_seconds: float = 30
    upload_seconds: float = 60  # the longest silence in the middle of a body
