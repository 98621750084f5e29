"""What is measured. A cell is one model, under one budget, doing one row's work."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

HEADRACE, LLAMA, BASELINE, PLAN = "headrace", "llama.cpp", "baseline", "plan"
GIB = 1 << 30
SLACK_TOKENS = 128  # for a sequence's last, partly filled page and its drafts


@dataclass(frozen=True)
class Model:
    title: str
    layers: int
    sampling: dict[str, float]  # its card's
    peers: tuple[str, ...] = (LLAMA, BASELINE)
    is_synthetic: bool = True
    walks: bool = True  # greedy decoding counts upwards
    is_dense: bool = False
    most_decode: int = 256  # so that the slowest engine takes seconds
    shards: int = 1  # which are written in parallel
    options: dict[str, Any] = field(default_factory=dict)


QWEN = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
MODELS = {
    "yardstick": Model("Qwen3.6-35B-A3B", 40, QWEN),
    "granite": Model("Granite 3.1 1B-A400M", 24, QWEN, is_synthetic=False, walks=False),
    "27b": Model("Qwen3.6-27B Q4_K", 64, QWEN, walks=False, is_dense=True, most_decode=12),
    "27b-nvfp4": Model(
        "Qwen3.6-27B NVFP4",
        64,
        QWEN,
        peers=(BASELINE,),
        walks=False,
        shards=3,
        options={"speculate": "off"},  # its MTP block is random
    ),
    "gemma4": Model(
        "Gemma 4 26B-A4B",
        30,
        {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
        peers=(LLAMA,),
        most_decode=128,
    ),
    "flash-next": Model(
        "Qwen3.8-Flash-Next",
        48,
        {"temperature": 1.0, "top_k": 20, "top_p": 0.95},
        peers=(LLAMA,),
        most_decode=128,
        shards=5,
    ),
    "gpt-oss": Model(
        "gpt-oss-120b", 36, {"temperature": 1.0}, peers=(LLAMA,), most_decode=128, shards=5
    ),
}


@dataclass(frozen=True)
class Budget:
    title: str
    device: str = "cuda"
    vram: int | None = None
    ram: int | None = None
    free_ram: int | None = None  # another process holds the rest, and the file starts uncached


BUDGETS = {
    "none": Budget("none"),
    "16GiB": Budget("16 GiB", vram=16 * GIB),
    "8GiB": Budget("8 GiB", vram=8 * GIB),
    "cpu": Budget("CPU, in memory", "cpu"),
    "disk": Budget("CPU, 7 GiB of RAM", "cpu", ram=7 * GIB, free_ram=8 * GIB),
}


@dataclass(frozen=True)
class Row:
    prompt: int
    decode: int
    sequences: int = 1
    context: int = 32768
    sampled: bool = False  # as the model's card says, and not greedily
    append: int = 0
    mtp: bool = False
    cpu_share: float | None = None
    request: str = ""  # one of REQUESTS, to go through the server
    figures: tuple[str, ...] = ("decode",)
    control: str = ""  # the row that this one should keep up with

    def sized(self, model: Model, shrink: int) -> "Row":
        prompt, decode, append, context = (
            -(-tokens // shrink) for tokens in (self.prompt, self.decode, self.append, self.context)
        )
        decode = min(decode, model.most_decode)
        context = max(context, self.sequences * (prompt + decode + SLACK_TOKENS))
        return replace(self, prompt=prompt, decode=decode, append=append, context=context)


# Each kind's title, and how its control's name ends.
REQUESTS = {
    "greedy": ("greedy", "direct"),
    "sampled": ("sampled", "http-greedy"),
    "top-p": ("top-p 0.95 alone", "http-greedy"),
    "logprobs": ("top-5 logprobs", "http-greedy"),
    "chat": ("a greedy chat", ""),
    "schema": ("a JSON schema", "http-chat"),
    "tool": ("a tool call", "http-chat"),
}
BOTH = "decode", "prefill"
SERVED = {
    **{f"x{n}-direct": Row(16, 256, n) for n in (1, 8)},
    **{
        f"x{n}-http-{kind}": Row(16, 256, n, request=kind, control=control and f"x{n}-{control}")
        for n in (1, 8)
        for kind, (_, control) in REQUESTS.items()
    },
}
ROWS = {
    "1k": Row(1024, 256, figures=BOTH),
    "1k-sampled": Row(1024, 256, sampled=True, figures=BOTH, control="1k"),
    "16k": Row(16384, 96, figures=BOTH),
    "100k": Row(100_000, 96, context=102_400, figures=BOTH),
    **{f"x{n}": Row(1024, 256, n) for n in (4, 8)},
    "x32": Row(1024, 256, 32, context=49152),
    "x64": Row(1024, 256, 64),
    **{f"x{n}-short": Row(16, 48, n) for n in (1, 8, 32)},
    **{f"x{n}-sampled": Row(16, 48, n, sampled=True, control=f"x{n}-short") for n in (8, 32)},
    "1k-mtp": Row(1024, 256, sampled=True, mtp=True, control="1k-sampled"),
    "x8-mtp": Row(16, 48, 8, sampled=True, mtp=True, control="x8-sampled"),
    "x32-mtp": Row(16, 48, 32, sampled=True, mtp=True, control="x32-sampled"),
    **{f"append-{n}": Row(16384, 0, append=n, figures=("append",)) for n in (30, 100, 300)},
    "context-2k": Row(1024, 256, context=2048, control="1k"),
    "context-128k": Row(1024, 256, context=131_072, control="1k"),
    "share-0": Row(1024, 256, cpu_share=0.0, control="1k"),
    **SERVED,
    "512": Row(512, 64, context=2048, figures=BOTH),
    "512-sampled": Row(512, 64, context=2048, sampled=True, figures=BOTH, control="512"),
    "128-sampled": Row(128, 48, context=2048, sampled=True, figures=BOTH),
}


class Cell(NamedTuple):
    model: str
    budget: str
    row: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def control(self) -> "Cell":
        """A row without a control gives a cell that is never measured."""
        return self._replace(row=ROWS[self.row].control)

    @property
    def prefill_twins(self) -> list["Cell"]:
        """The greedy and the sampled cell that time one prefill. It is one of them."""
        greedy = ROWS[self.row].control or self.row
        return [
            self._replace(row=name)
            for name, row in ROWS.items()
            if "prefill" in row.figures and greedy in (name, row.control)
        ]

    def engines(self) -> list[str]:
        """Those that can do its work."""
        row = ROWS[self.row]
        can = {
            LLAMA: not (self.row in SERVED or row.mtp or row.cpu_share is not None),
            # Its script neither samples, nor keeps a very long prompt on the walk.
            BASELINE: not row.sampled and self.row != "100k",
        }
        peers = [peer for peer in MODELS[self.model].peers if can[peer]]
        return [HEADRACE, *peers, *([PLAN] if self.row in ("1k", "1k-sampled") else [])]


def cells(models: str, budgets: str, rows: str | Iterable[str]) -> list[Cell]:
    rows = rows.split() if isinstance(rows, str) else rows
    return [Cell(m, b, row) for m in models.split() for b in budgets.split() for row in rows]


QUICK = [
    *cells("yardstick", "none 16GiB 8GiB", "1k 16k"),
    *cells("yardstick", "none", "x8 x32"),
    *cells("yardstick", "16GiB", "x4"),
]
SUITES = {
    "quick": QUICK,
    "gpu": [
        *QUICK,
        *cells("yardstick", "none 16GiB 8GiB", "1k-sampled 1k-mtp"),
        *cells("yardstick", "none 16GiB 8GiB", "x8-short x8-sampled x32-short x32-sampled"),
        *cells("yardstick", "none 8GiB", "append-30 append-100 append-300 100k"),
        *cells("yardstick", "none", ["x64", "x8-mtp", "x32-mtp", *SERVED]),
        *cells("yardstick", "8GiB", "context-2k context-128k share-0"),
        *cells("granite", "none", "1k 1k-sampled"),
        *cells("27b", "8GiB", "1k"),
        *cells("27b-nvfp4", "none", "x1-short x32-short"),
        *cells("gemma4 flash-next gpt-oss", "16GiB 8GiB", "1k 1k-sampled 16k"),
    ],
    "cpu": [
        *cells("granite", "cpu", "512 512-sampled x1-direct x1-http-greedy"),
        Cell("yardstick", "disk", "128-sampled"),
    ],
}


def in_order(chosen: Iterable[Cell]) -> list[Cell]:
    models, budgets, rows = list(MODELS), list(BUDGETS), list(ROWS)
    return sorted(
        chosen, key=lambda c: (models.index(c.model), budgets.index(c.budget), rows.index(c.row))
    )
