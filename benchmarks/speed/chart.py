"""The README's chart: the yardstick's speed at each budget, beside llama.cpp's."""

from collections.abc import Sequence
from xml.sax.saxutils import escape

from benchmarks.speed.cells import BUDGETS, LLAMA
from benchmarks.speed.report import Line

PANELS = {
    ("1k-sampled", "decode"): "Sampled decode after {:,} tokens",
    ("16k", "prefill"): "Prefill of {:,} tokens",
}
PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, BAR = 420, 78, 280, 18
OURS, THEIRS, INK = "#0b6e99", "#a7afb5", "#1f2a30"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def panel(left: int, title: str, lines: Sequence[Line]) -> list[str]:
    heading = f"{title.format(lines[0].setup.row.prompt)}, tokens/s"
    shapes = [text(left, 26, heading, 'font-weight="bold"')]
    scale = LONGEST_BAR / max(max(line.value(), line.value(LLAMA)) for line in lines)
    for index, line in enumerate(lines):
        top, budget = 42 + index * 3 * BAR, BUDGETS[line.cell.budget]
        shapes.append(text(left, top + BAR + 4, budget.title if budget.vram else "No budget"))
        for y, speed, colour in (
            (top, line.value(), OURS),
            (top + BAR + 1, line.value(LLAMA), THEIRS),
        ):
            shapes.append(box(left + LABEL_WIDTH, y, speed * scale, BAR, colour))
            shapes.append(text(left + LABEL_WIDTH + speed * scale + 5, y + 14, f"{speed:,.0f}"))
    return shapes


def chart(lines: Sequence[Line]) -> str | None:
    """None unless every panel has a cell that both engines ran."""
    paired = [x for x in lines if x.cell.model == "yardstick" and x.value() and x.value(LLAMA)]
    width, height = 20 + PANEL_WIDTH * len(PANELS), 232
    shapes = [box(0, 0, width, height, "white")]
    for index, (work, title) in enumerate(PANELS.items()):
        if not (chosen := [line for line in paired if (line.cell.row, line.phase) == work]):
            return None
        shapes += panel(20 + index * PANEL_WIDTH, title, chosen)
    for x, colour, name in (20, OURS, "Headrace"), (125, THEIRS, "llama.cpp"):
        shapes += [box(x, 205, 12, 12, colour), text(x + 18, 216, name)]
    gpu = chosen[0].results.environment.hardware["GPU"].partition(",")[0]
    shapes.append(
        text(235, 216, f"{gpu}, by GPU memory budget. Synthetic {chosen[0].model_title()}.")
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
