"""Results as tables. A figure is the median of the warm repeats of every round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.speed.cells import (
    BASELINE,
    BUDGETS,
    HEADRACE,
    LLAMA,
    MODELS,
    PLAN,
    REQUESTS,
    ROWS,
    Cell,
    Row,
)
from benchmarks.speed.results import Results, Run, Setup
from headrace.measure.bench import warm
from headrace.measure.tables import figure, table
from headrace.sizes import format_size

FIELDS = {"decode": "decode_tok_s", "prefill": "prefill_tok_s", "append": "append_s"}


def warm_median(runs: Iterable[Run], phase: str) -> float | None:
    repeats = [x for run in runs if run.figures for x in warm(getattr(run.figures, FIELDS[phase]))]
    return median(repeats) if repeats else None


def shown(value: float | None, phase: str) -> str:
    if value is None:
        return ""
    return figure(1000 * value, "ms") if phase == "append" else figure(value)


def progress_line(run: Run) -> str:
    figures = (
        f"{phase} {shown(warm_median([run], phase), phase)}" for phase in run.setup.row.figures
    )
    return f"{run.cell}, {run.engine}: {run.error or ', '.join(figures)}"


@dataclass(frozen=True)
class Line:
    """One figure of one cell."""

    results: Results
    cell: Cell
    phase: str

    @property
    def runs(self) -> list[Run]:
        return [run for run in self.results.runs if run.cell == self.cell]

    @property
    def setup(self) -> Setup:
        return (self.results.of(HEADRACE, self.cell) or self.runs)[-1].setup

    def value(self, engine: str = HEADRACE) -> float | None:
        # The later of two rows reads the same prompts with warmer caches.
        cells = self.cell.prefill_twins if self.phase == "prefill" else [self.cell]
        medians = (warm_median(self.results.of(engine, cell), self.phase) for cell in cells)
        return max(filter(None, medians), default=None)

    def last(self, field: str) -> Any:
        runs = [run for run in self.results.of(HEADRACE, self.cell) if run.figures]
        return getattr(runs[-1].figures, field) if runs else None

    def ratio_to(self, other: float | None) -> str:
        """Above 1, Headrace is the quicker."""
        if not (other and (ours := self.value())):
            return ""
        return f"{other / ours if self.phase == 'append' else ours / other:.2f}x"

    def ratio_to_control(self) -> str:
        control = Line(self.results, self.cell.control, self.phase)
        return self.ratio_to(control.value()) if self.phase == "decode" else ""

    def model_title(self) -> str:
        model, layers = MODELS[self.cell.model], self.last("layers")
        cut = f", cut to {layers} layers" if layers and layers != model.layers else ""
        return model.title + cut

    def gpu_hits(self) -> str:
        rates = self.last("hit_rate")
        is_budgeted = self.phase == "decode" and BUDGETS[self.cell.budget].vram
        return f"{rates['gpu']:.1%}" if rates and is_budgeted else ""

    def link_in_use(self) -> str:
        used, most = self.last("link_gb_s"), link_gb_s(self.results)
        return f"{used / most:.0%}" if used and most and self.phase == "prefill" else ""

    def notes(self) -> str:
        notes = [f"{run.engine}: {problem}" for run in self.runs for problem in problems(run)]
        if self.value() and self.setup.build != self.results.code:
            notes.append("from earlier code")
        if self.phase == "decode" and (acceptance := self.last("acceptance")) is not None:
            notes.append(f"{acceptance:.0%} of drafts accepted")
        return "; ".join(dict.fromkeys(notes))


def link_gb_s(results: Results) -> float | None:
    """The best of the probes, since other work on the host can only slow one."""
    probes = (run.figures.link_gb_s for run in results.runs if run.engine == PLAN and run.figures)
    return max(filter(None, probes), default=None)


def problems(run: Run) -> list[str]:
    if not (figures := run.figures):
        return ["failed"]
    found, budget = [], BUDGETS[run.cell.budget]
    if MODELS[run.cell.model].walks and figures.walked_ids_in_order is False:
        found.append("ids out of order")
    for most, peak in (budget.vram, figures.peak_vram_bytes), (budget.ram, figures.peak_ram_bytes):
        if most and peak and peak > most:
            found.append(f"{format_size(peak - most)} over budget")
    if budget.free_ram and figures.device_bytes_read == 0:
        found.append("read nothing from a disk")
    return found


def work_title(row: Row, phase: str, usual_context: bool) -> str:
    if phase == "append":
        return f"First token after {row.append} more on {row.prompt:,}"
    if phase == "prefill":
        return f"Prefill {row.prompt:,}"
    parts = [f"Decode {row.decode} after {row.prompt:,}"]
    if row.request:
        parts = [f"{row.decode} tokens through HTTP", REQUESTS[row.request][0]]
    else:
        parts += ["sampled" if row.sampled else "greedy", *["MTP"] * row.mtp]
    parts += [f"{row.sequences} sequences"] * (row.sequences > 1)
    parts += [f"`--context {row.context}`"] * (not usual_context)
    parts += [f"`--cpu-share {row.cpu_share}`"] * (row.cpu_share is not None)
    return ", ".join(parts)


COLUMNS: list[tuple[str, str, Callable[[Line], str]]] = [  # with the engine that each is about
    ("Model", HEADRACE, Line.model_title),
    (
        "Work",
        HEADRACE,
        lambda x: work_title(x.setup.row, x.phase, not x.cell.row.startswith("context")),
    ),
    ("Budget", HEADRACE, lambda x: BUDGETS[x.cell.budget].title),
    ("Headrace", HEADRACE, lambda x: shown(x.value(), x.phase)),
    ("Against its control", HEADRACE, Line.ratio_to_control),
    ("llama.cpp", LLAMA, lambda x: shown(x.value(LLAMA), x.phase)),
    ("Ratio", LLAMA, lambda x: x.ratio_to(x.value(LLAMA))),
    ("Baseline", BASELINE, lambda x: shown(x.value(BASELINE), x.phase)),
    ("Ratio", BASELINE, lambda x: x.ratio_to(x.value(BASELINE))),
    ("`plan`'s estimate", PLAN, lambda x: shown(x.value(PLAN), x.phase)),
    ("GPU hits", HEADRACE, Line.gpu_hits),
    ("Link in use", HEADRACE, Line.link_in_use),
    ("Peak GPU", HEADRACE, lambda x: format_size(n) if (n := x.last("peak_vram_bytes")) else ""),
    ("Notes", HEADRACE, Line.notes),
]


def lines_of(measured: Iterable[tuple[Cell, Results]]) -> list[Line]:
    """Each row's budgets stand together. A prefill that its control shows is not repeated."""
    found = [
        Line(results, cell, phase) for cell, results in measured for phase in ROWS[cell.row].figures
    ]
    models, rows, budgets = list(MODELS), list(ROWS), list(BUDGETS)
    present = {line.cell for line in found if line.runs}
    kept = [
        x
        for x in found
        if x.cell in present and not (x.phase == "prefill" and x.cell.control in present)
    ]
    return sorted(
        kept,
        key=lambda x: (
            models.index(x.cell.model),
            list(FIELDS).index(x.phase),
            rows.index(x.cell.row),
            budgets.index(x.cell.budget),
        ),
    )


def markdown(lines: Sequence[Line], engines: Iterable[str]) -> str:
    columns = [(title, [*map(cell, lines)]) for title, engine, cell in COLUMNS if engine in engines]
    if len({line.model_title() for line in lines}) == 1 and _synthetic_titles(lines):
        del columns[0]  # the caption names it
    titles, cells = zip(*((title, cells) for title, cells in columns if any(cells)), strict=True)
    return f"{table(titles, list(zip(*cells, strict=True)))}\n\n{caption(lines)}"


def _synthetic_titles(lines: Sequence[Line]) -> list[str]:
    return [*dict.fromkeys(x.model_title() for x in lines if MODELS[x.cell.model].is_synthetic)]


def caption(lines: Sequence[Line]) -> str:
    sentences = ["Tokens per second, unless in ms."]
    if synthetic := _synthetic_titles(lines):
        sentences.append(f"Synthetic weights: {', '.join(synthetic)}.")
    for line in lines:
        sentences.append(machine(line))
        sentences += ["A dry run on the CPU."] * line.setup.is_dry_run
        sentences += [f"Posed as `{line.setup.pose}`."] * bool(line.setup.pose)
    peers = (run.figures.version for x in lines for run in x.runs if run.figures)
    sentences += [f"llama.cpp is that of {version}." for version in peers if version]
    return " ".join(dict.fromkeys(sentences))


def machine(line: Line) -> str:
    environment, link = line.results.environment, link_gb_s(line.results)
    parts = [environment.hardware["CPU"], f"{environment.hardware['RAM']} of RAM"]
    if BUDGETS[line.cell.budget].device == "cuda" and not line.setup.is_dry_run:
        parts += [environment.hardware["GPU"], *([f"a link of {link:.0f} GB/s"] if link else [])]
    return f"Measured on {environment.date} with {', '.join(parts)}."
