"""Write result files' figures into the README and the manual, and redraw the chart.

A table stands between `<!-- speed: NAME -->` and `<!-- /speed -->`, and is left as it is if the
files have none of its cells. A cell comes whole from the last file that has it.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.cells import BUDGETS, HEADRACE, LLAMA, ROWS, Cell, cells
from benchmarks.speed.chart import chart
from benchmarks.speed.processes import ROOT
from benchmarks.speed.report import Line, caption, lines_of, markdown, shown
from benchmarks.speed.results import Results
from headrace.errors import HeadraceError
from headrace.measure.tables import table

BLOCK = re.compile(r"(<!-- speed: (\w+) -->\n).*?(<!-- /speed -->)", re.DOTALL)
HEADLINES = {  # apart, so that one machine's file leaves the other's rows
    "gpu_headlines": [
        *cells("yardstick", "none 16GiB 8GiB", "1k-sampled"),
        Cell("granite", "none", "1k-sampled"),
    ],
    "cpu_headlines": [
        Cell("granite", "cpu", "512-sampled"),
        Cell("yardstick", "disk", "128-sampled"),
    ],
}


def table_of(cell: Cell) -> str:
    row = ROWS[cell.row]
    if BUDGETS[cell.budget].device == "cpu":
        return "cpu"
    if cell.model != "yardstick":
        return "dense" if cell.model.startswith("27b") else "models"
    if row.mtp:
        return "mtp"
    is_control = cell.row.endswith(("-short", "-direct"))
    return "sampling" if row.request or is_control or (row.sampled and row.sequences > 1) else "gpu"


def headlines(chosen: list[Cell], measured: dict[Cell, Results]) -> str | None:
    lines, rows = [], []
    for cell in filter(measured.get, chosen):
        both = [Line(measured[cell], cell, phase) for phase in ("decode", "prefill")]
        figures = [f for x in both for f in (shown(x.value(), x.phase), x.ratio_to(x.value(LLAMA)))]
        budget = BUDGETS[cell.budget]
        where = f"GPU, {budget.title if budget.vram else 'no budget'}"
        work = both[0].model_title(), where if budget.device == "cuda" else budget.title
        rows.append([*work, f"{both[0].setup.row.prompt:,}", *figures])
        lines += both
    header = "Model", "On", "Prompt", "Decode", "Against llama.cpp", "Prefill", "Against llama.cpp"
    return f"{table(header, rows)}\n\n{caption(lines)}" if rows else None


def tables(measured: dict[Cell, Results]) -> dict[str, str | None]:
    found = {name: headlines(chosen, measured) for name, chosen in HEADLINES.items()}
    for name in set(map(table_of, measured)):
        lines = lines_of(item for item in measured.items() if table_of(item[0]) == name)
        found[name] = markdown(lines, (HEADRACE, LLAMA))
    return found


def publish(files: Sequence[Path], root: Path) -> None:
    measured = {
        run.cell: results
        for results in map(Results.read, files)
        for run in results.runs
        if run.engine == HEADRACE and run.figures
    }
    made = tables(measured)

    def fill(block: re.Match[str]) -> str:
        if not (text := made.pop(block[2], None)):
            return block[0]
        print(f"Wrote the table {block[2]}.")
        rows, _, words = text.rpartition("\n\n")
        return (
            f"{block[1]}{rows}\n\n{textwrap.fill(words, 100, break_on_hyphens=False)}\n{block[3]}"
        )

    for page in root / "README.md", *sorted((root / "docs").glob("*.md")):
        before = page.read_text(encoding="utf-8")
        if (after := BLOCK.sub(fill, before)) != before:
            page.write_text(after, encoding="utf-8")
    if drawing := chart(lines_of(measured.items())):
        (root / "docs/speed.svg").write_text(drawing, encoding="utf-8")
        print("Drew the chart.")
    if homeless := [name for name, text in made.items() if text]:
        raise SystemExit(f"No page has markers for: {', '.join(homeless)}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.publish", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--root", type=Path, default=ROOT, help="holds README.md and docs/")
    args = parser.parse_args()
    try:
        publish(args.results, args.root)
    except (HeadraceError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
