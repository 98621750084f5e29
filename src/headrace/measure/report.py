"""A bundle's Markdown report. Its plot is text, so it survives being pasted anywhere."""

import math
from collections.abc import Sequence

from headrace.measure.environment import Environment
from headrace.measure.paired import FALSE_ALARMS, Estimate, Finding
from headrace.measure.schedule import Run
from headrace.measure.summary import Check, Summary
from headrace.measure.tables import NOT_MEASURED, code, figure, table

_COLUMNS = ("Work", "Metric", "A", "B", "B / A", "Interval", "Noise", "B is", "Verdict")
_ADJECTIVES = {"bytes": "smaller"}
_HALF_WIDTH = 22
_NARROWEST_AXIS = 1.05


def render(
    setup: Sequence[tuple[str, str]],
    environment: Environment,
    runs: Sequence[Run],
    summary: Summary,
) -> str:
    facts = [
        *setup,
        ("Command", environment.command),
        ("Date", environment.date),
        ("Hardware", "; ".join(f"{k}: {v}" for k, v in environment.hardware.items())),
        ("Versions", ", ".join(f"{k} {v}" for k, v in environment.versions.items())),
    ]
    sections = [
        "## B against A",
        "\n".join(f"- {name}: {code(value)}" for name, value in facts),
        results(summary),
        "### Controls",
        _controls([run for run in runs if run.slot.stage == "timed"], summary.void_runs),
    ]
    return "\n\n".join(sections) + "\n"


def results(summary: Summary) -> str:
    sections = [outcome(summary), "\n".join(f"- {_check(check)}" for check in summary.checks)]
    if measured := [finding for finding in summary.findings if finding.estimate]:
        method = (
            f"A and B are medians. The intervals hold jointly at {1 - FALSE_ALARMS:.0%}. Noise is "
            f"the null control: the typical gap within {measured[0].null_pairs} A/A and B/B pairs."
        )
        rows = [_row(finding) for finding in summary.findings]
        sections += [table(_COLUMNS, rows), method, f"```text\n{_plot(measured)}\n```"]
    return "\n\n".join(filter(None, sections))


def outcome(summary: Summary) -> str:
    if not summary.valid:
        return f"**Invalid evidence:** {'; '.join(map(code, summary.problems))}"
    verdicts = [finding.verdict for finding in summary.findings]
    counts = [f"{name} in {verdicts.count(name)}" for name in ("better", "worse", "within noise")]
    if summary.tie_margin:
        counts.insert(2, f"tied (within {100 * summary.tie_margin:g}%) in {verdicts.count('tie')}")
    measured = len(verdicts) - verdicts.count("not measured")
    return f"**Valid.** Of {measured} measured rows, B is {', '.join(counts)}."


def _check(check: Check) -> str:
    facts = [f"{check.tokens_agreeing} of {check.tokens_compared} tokens agree"]
    if check.logit_hashes_agreeing is not None:
        facts.append(f"{check.logit_hashes_agreeing} have identical logits")
    if check.mean_kl is not None:
        facts.append(f"mean KL {check.mean_kl:.2g}")
    if check.goldens_cover_checkpoint is not None:
        verb = "cover" if check.goldens_cover_checkpoint else "do not cover"
        facts.append(f"the goldens {verb} the checkpoint")
    return f"Correctness, {check.subject}: {', '.join(facts)}."


def _row(finding: Finding) -> tuple[str, ...]:
    estimate, unit = finding.estimate, finding.metric.unit
    if estimate is None:
        return finding.case, finding.metric.name, *[""] * 6, finding.verdict
    return (
        finding.case,
        finding.metric.name,
        figure(estimate.a, unit),
        figure(estimate.b, unit),
        f"{estimate.ratio:.3f}",
        f"{estimate.low:.3f} to {estimate.high:.3f}",
        f"±{estimate.noise - 1:.1%}",
        f"{_ADJECTIVES.get(unit, 'faster')} in {estimate.b_ahead}/{finding.pairs}",
        finding.verdict,
    )


def _plot(findings: Sequence[Finding]) -> str:
    """Ratios on a logarithmic axis, turned so that better is always to the right."""
    estimates = [(finding, finding.estimate) for finding in findings if finding.estimate]
    widest = max(abs(math.log(estimate.ratio)) for _, estimate in estimates)
    reach = max(math.log(_NARROWEST_AXIS), 1.3 * widest)
    case_width = max(len(finding.case) for finding in findings)
    lines = {
        f"{finding.case:<{case_width}}  {finding.metric.name}": _bar(
            estimate, reach if finding.metric.higher_is_better else -reach
        )
        for finding, estimate in estimates
    }
    edge = f"{math.exp(reach):.2f}x"
    axis = f"{f'{edge} worse':<{_HALF_WIDTH}}={f'{edge} better':>{_HALF_WIDTH}}"
    width = max(map(len, lines))
    rows = [f"{label:<{width}}  {bar}".rstrip() for label, bar in {"": axis, **lines}.items()]
    return "\n".join([*rows, "", "o ratio   --- interval   ::: noise"])


def _bar(estimate: Estimate, reach: float) -> str:
    def column(ratio: float) -> int:
        return _HALF_WIDTH + round(_HALF_WIDTH * max(-1, min(1, math.log(ratio) / reach)))

    cells = [" "] * (2 * _HALF_WIDTH + 1)
    strokes = (
        (":", 1 / estimate.noise, estimate.noise),
        ("-", estimate.low, estimate.high),
        ("|", 1, 1),
        ("o", estimate.ratio, estimate.ratio),
    )
    for mark, *ends in strokes:
        left, right = sorted(map(column, ends))
        cells[left : right + 1] = mark * (right - left + 1)
    return "".join(cells)


def _controls(runs: Sequence[Run], void_runs: Sequence[str]) -> str:
    controls = [run.controls for run in runs]
    probes = [gb_s for c in controls for gb_s in (c.memory_gb_s_before, c.memory_gb_s_after)]
    spans = {
        "Outside load": _span([c.outside_cores for c in controls], "cores"),
        "Swap traffic": _span([c.machine_swap_traffic_bytes for c in controls], "bytes"),
        "Memory probe": _span(probes, "GB/s"),
        "Void runs": f"{len(void_runs)} of {len(runs)}",
    }
    lines = [f"- {name}: {span}" for name, span in spans.items()]
    return "\n".join([*lines, *(f"  - {reason}" for reason in void_runs)])


def _span(values: Sequence[float | None], unit: str) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return NOT_MEASURED
    return " to ".join(dict.fromkeys(figure(end, unit) for end in (min(known), max(known))))
