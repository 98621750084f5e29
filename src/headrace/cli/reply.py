"""Showing a reply: its text on standard output, and everything about it on standard error."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol, TextIO

from headrace.cli.options import tell
from headrace.engine import Engine
from headrace.engine.requests import Progress, Stats
from headrace.frontend.choice import Choice
from headrace.frontend.progress import ProgressLine
from headrace.frontend.stream import Completion, Stream
from headrace.platform.memory import peak_resident_bytes
from headrace.sizes import format_size

# A model can be made to repeat anything, and these would be commands to a terminal.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Channel(Protocol):
    def write(self, text: str) -> None: ...
    def close(self) -> None: ...


class _PlainChannel:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._is_terminal = file.isatty()
        self._line_open = False

    def write(self, text: str) -> None:
        if text:
            self._file.write(CONTROLS.sub("", text) if self._is_terminal else text)
            self._file.flush()
            self._line_open = not text.endswith("\n")

    def close(self) -> None:
        if self._line_open:
            self.write("\n")


class ReplyPrinter:
    """Made before the model loads, so that the memory plan counts what it imports."""

    def __init__(self, as_json: bool, quiet: bool) -> None:
        self.open_channel: Callable[[], Channel] = lambda: _PlainChannel(sys.stdout)
        self._as_json = as_json
        self._quiet = quiet
        self._progress = ProgressLine(quiet)

    def note(self, line: str) -> None:
        if not self._quiet:
            tell(line)

    def show(self, engine: Engine, choice: Choice) -> Completion:
        if dropped := choice.usage.dropped_messages:
            self.note(f"The oldest {dropped} messages are left out, to fit the context.")
        with (
            Stream(engine, choice, on_progress=self._show_progress) as stream,
            closing(self.open_channel()) as content,
            closing(_PlainChannel(sys.stderr)) as reasoning,
            self._progress,
        ):
            for chunk in stream:
                self._progress.clear()
                if not self._as_json:
                    reasoning.write("" if self._quiet else chunk.reasoning)
                    if chunk.text:
                        reasoning.close()
                        content.write(chunk.text)
        completion = stream.result()
        peaks = peak_resident_bytes(), engine.peak_gpu_bytes()
        if self._as_json:
            print(json.dumps(_as_json(completion, *peaks)), flush=True)
        if choice.end and choice.end.context_full:
            self.note(f"The reply filled the context of {engine.context:,} tokens; see --context.")
        self.note(stats_line(completion.stats, *peaks))
        return completion

    def _show_progress(self, progress: Progress) -> None:
        if progress.fraction:
            self._progress.show(f"Reading {progress.prompt_tokens:,} tokens", progress.fraction)


def _hit_rates(stats: Stats) -> dict[str, float] | None:
    """Of decoding. A prompt touches most experts once, whatever the cache holds."""
    counters = stats.decode_counters if stats.decode_counters.uses else stats.prefill_counters
    counts = {"gpu": counters.gpu_hits, "ram": counters.ram_hits, "disk": counters.disk_reads}
    return (
        {tier: count / counters.uses for tier, count in counts.items()} if counters.uses else None
    )


def _disk_bytes(stats: Stats) -> int:
    return stats.prefill_counters.disk_bytes + stats.decode_counters.disk_bytes


def stats_line(stats: Stats, peak_ram: int, peak_vram: int | None) -> str:
    def speed(tokens: int, per_second: float | None) -> str:
        count = f"{tokens:,} token{'s' * (tokens != 1)}"
        return count if per_second is None else f"{count} at {per_second:,.1f}/s"

    prefill = speed(stats.prompt_tokens - stats.cached_tokens, stats.prefill_tok_s)
    cached = f" ({stats.cached_tokens:,} more cached)" if stats.cached_tokens else ""
    parts = [
        f"prefill {prefill}{cached}",
        f"decode {speed(stats.generated_tokens, stats.decode_tok_s)}",
    ]
    if stats.drafted_tokens:
        parts.append(f"drafts {stats.accepted_tokens:,} of {stats.drafted_tokens:,} accepted")
    if rates := _hit_rates(stats):
        gpu = f"GPU {rates['gpu']:.0%}, " if rates["gpu"] or peak_vram else ""
        parts.append(f"experts {gpu}RAM {rates['ram']:.0%}, disk {rates['disk']:.0%}")
        parts.append(f"read {format_size(_disk_bytes(stats))}")
    vram = f", GPU {format_size(peak_vram)}" if peak_vram else ""
    return " | ".join([*parts, f"peak RAM {format_size(peak_ram)}{vram}"])


def _as_json(completion: Completion, peak_ram: int, peak_vram: int | None) -> dict[str, Any]:
    stats = completion.stats
    return {
        "version": 1,
        "text": completion.text,
        "reasoning": completion.reasoning,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "stats": {
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": stats.cached_tokens,
            "generated_tokens": stats.generated_tokens,
            "drafted_tokens": stats.drafted_tokens,
            "accepted_tokens": stats.accepted_tokens,
            "prefill_tok_s": stats.prefill_tok_s,
            "decode_tok_s": stats.decode_tok_s,
            "hit_rates": _hit_rates(stats),
            "disk_bytes": _disk_bytes(stats),
            "peak_ram_bytes": peak_ram,
            "peak_vram_bytes": peak_vram,
        },
    }
