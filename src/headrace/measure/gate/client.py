"""Streaming completions from one OpenAI-compatible server."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from headrace.errors import HeadraceError, RequestError

_TIMEOUT = httpx.Timeout(600, connect=10)


class ServerError(HeadraceError):
    """A server could not be reached, or did not answer as the protocol says."""

    def __init__(self, fault: str, quoted: str = "") -> None:
        super().__init__(f"{fault} {quoted}".rstrip())
        self.fault, self.quoted = fault, quoted  # our words, and the server's


@dataclass(frozen=True)
class Address:
    url: str  # up to, and without, /v1
    api_key: str | None = field(default=None, repr=False)


def parse_address(url: str, api_key: str | None = None) -> Address:
    try:
        parsed = httpx.URL(url.strip())
        usable = parsed.scheme in ("http", "https") and parsed.host and not parsed.query
        usable = usable and (parsed.port or 0) in range(65536)
    except httpx.InvalidURL:
        usable = False
    if not usable:
        raise RequestError(f"{url!r} is not a server's address; write it as http://HOST:PORT")
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise RequestError("an API key has a character that no header can carry; copy it again")
    root = str(parsed).rstrip("/").removesuffix("/completions").removesuffix("/v1")
    return Address(root, api_key)


@dataclass
class Completion:
    """Times are `time.perf_counter()`."""

    sent: float
    ended: float | None = None
    text: str = ""
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None


class Server:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self._http = http
        self._model = model
        self._build = ""

    @property
    def description(self) -> str:
        """The model's name, and the build that the server's replies have named so far."""
        return ", ".join(filter(None, (f"serving {self._model}", self._build)))

    async def complete(
        self, prompt: Sequence[int], max_tokens: int, *, ignore_eos: bool
    ) -> Completion:
        body = {
            "model": self._model,
            "prompt": list(prompt),
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": ignore_eos,
            "cache_prompt": False,
        }
        completion = Completion(sent=time.perf_counter())
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            await _require_success(response)
            async for line in _lines(response):
                name, _, data = line.partition(":")
                if name == "data" and data.strip() != "[DONE]":
                    self._take(data, completion)
        if completion.ended is None:
            raise ServerError("the reply ended without a finish_reason")
        return completion

    def _take(self, data: str, completion: Completion) -> None:
        now = time.perf_counter()
        try:
            chunk = json.loads(data)
            if "error" in chunk:
                raise ServerError("the server reported", f"{chunk['error']!r:.200}")
            for choice in chunk.get("choices") or ():
                if choice.get("text"):
                    completion.text += choice["text"].encode(errors="replace").decode()
                    completion.arrivals.append(now)
                if choice.get("finish_reason"):
                    completion.ended = now
            if usage := chunk.get("usage"):
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                completion.prompt_tokens = int(usage["prompt_tokens"])
                completion.completion_tokens = int(usage["completion_tokens"])
                completion.cached_tokens = None if cached is None else int(cached)
            self._build = str(chunk.get("system_fingerprint") or self._build)
        except _MALFORMED:
            raise ServerError("the reply has a malformed event:", f"{data!r:.200}") from None


_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator[Server]:
    """Talks to the given address alone: no proxy from the environment, and no redirect."""
    headers = {"Authorization": f"Bearer {address.api_key}"} if address.api_key else {}
    try:
        async with httpx.AsyncClient(
            base_url=address.url,
            headers=headers,
            timeout=_TIMEOUT,
            # A kept connection may be closed by the server just as it is reused.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        ) as http:
            response = await http.get("/v1/models")
            await _require_success(response)
            try:
                listed: Any = response.json()["data"][0]["id"]
            except _MALFORMED:
                raise ServerError(f"{address.url}/v1/models lists no model") from None
            yield Server(http, str(listed))
    except httpx.HTTPError as error:
        reason = str(error) or type(error).__name__
        raise ServerError(f"no answer from {address.url} ({reason}); is it running?") from None


async def _require_success(response: httpx.Response) -> None:
    if not response.is_success:
        detail = (await response.aread())[:200].decode(errors="replace")
        raise ServerError(f"{response.url.path} answered {response.status_code}:", repr(detail))


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    # httpx's own reader also splits at U+2028 and the like, which JSON strings may hold.
    unfinished = ""
    async for text in response.aiter_text():
        *lines, unfinished = (unfinished + text).split("\n")
        for line in lines:
            yield line
