import random

import pytest
from support.evidence import Machine, simulated_comparison

from headrace.measure.paired import Metric, Sample, judge, student_t
from headrace.measure.schedule import balanced_order, pair_up

SECONDS = Metric("time", "s", higher_is_better=False)
REPORTS = [300, pytest.param(5000, marks=pytest.mark.slow)]


def simulated_reports(count, **settings):
    comparison = simulated_comparison()
    for seed in range(count):
        summary = comparison.assess(Machine(comparison, seed, **settings).runs()).summary
        assert summary.valid
        yield summary.findings


@pytest.mark.parametrize(
    ("alpha", "freedom", "tabulated"),
    [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.01, 7, 3.499), (0.001, 10, 4.587), (0.05, 120, 1.980)],
)
def test_quantiles_match_the_tables(alpha, freedom, tabulated):
    assert student_t(alpha, freedom) == pytest.approx(tabulated, abs=6e-4)


@pytest.mark.parametrize("reports", REPORTS)
@pytest.mark.parametrize("drift", [0, 0.01])
def test_identical_arms_are_seldom_called_different(reports, drift):
    alarms = sum(
        any(finding.verdict != "within noise" for finding in findings)
        for findings in simulated_reports(reports, drift=drift)
    )
    print(f"{alarms} false alarms in {reports} reports")
    assert alarms <= 0.05 * reports


@pytest.mark.parametrize("reports", REPORTS)
@pytest.mark.parametrize(("effect", "verdict"), [(1.1, "worse"), (1 / 1.1, "better")])
def test_ten_percent_over_two_percent_noise_is_found(reports, effect, verdict):
    found = sum(
        {finding.verdict for finding in findings if finding.metric.name == "decode"} == {verdict}
        for findings in simulated_reports(reports, noise=0.02, effect=effect)
    )
    print(f"found at both prompt lengths in {found} of {reports} reports")
    assert found >= 0.95 * reports


def simulated_gate(seed, effect):
    """Verdicts for the gate's defaults: four metrics, six concurrencies, three repetitions.

    The effect is on the first metric only, whose rows come first.
    """
    draw, order = random.Random(seed), [arm for pair in range(3) for arm in balanced_order(pair)]
    samples = []
    for index in range(4):
        metric, levels = Metric(str(index), "s", False), {"A": 1, "B": 1 if index else effect}
        for case in range(6):
            figures = [(arm, levels[arm] * draw.lognormvariate(0, 0.02)) for arm in order]
            samples.append(pair_up(str(case), metric, figures))
    return [finding.verdict for finding in judge(samples, pool_cases=True)]


@pytest.mark.parametrize("reports", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_gate_seldom_cries_wolf_and_fails_a_server_ten_percent_slower(reports):
    alarms = sum(set(simulated_gate(seed, 1)) != {"within noise"} for seed in range(reports))
    losses = [simulated_gate(seed, 1.1)[:6].count("worse") for seed in range(reports)]
    failed = reports - losses.count(0)
    print(f"of {reports}: {alarms} false alarms, {failed} lost, {sum(losses) / 6:.0f} in each row")
    assert alarms <= 0.05 * reports and failed >= 0.95 * reports


def test_a_steady_saving_below_the_gap_between_identical_runs_is_noise():
    pairs = [(level, level - 14) for level in (8000, 8100, 7950, 8060)]
    [steady] = judge([Sample("x", SECONDS, pairs, [(8000, 8001)])])
    [noisy] = judge([Sample("x", SECONDS, pairs, [(8000, 8100)])])
    assert (steady.verdict, noisy.verdict) == ("better", "within noise")
    assert noisy.estimate.b_ahead == 4 and noisy.estimate.high < 1


def test_null_pairs_are_the_neighbours_of_one_arm():
    sample = pair_up("x", SECONDS, list(zip("ABBAAB", [1, 2, 3, 4, 5, 6], strict=True)))
    assert sample.pairs == [(1, 2), (4, 3), (5, 6)]
    assert sample.null_pairs == [(2, 3), (4, 5)]


def test_a_missing_figure_is_not_measured():
    [finding] = judge([pair_up("x", SECONDS, list(zip("ABBA", [1, 2, None, 4], strict=True)))])
    assert (finding.verdict, finding.estimate) == ("not measured", None)


def test_pooling_lets_three_pairs_show_an_effect_but_spares_a_noisy_row():
    def row(*ratios):
        return Sample("x", SECONDS, [(1, ratio) for ratio in ratios], [(1, 1.01)])

    rows = [row(1.08, 1.12, 1.1), row(1.0, 1.2, 1.1), *[row(0.98, 1.02, 1.0)] * 18]
    assert judge(rows)[0].verdict == "within noise"
    assert [f.verdict for f in judge(rows, pool_cases=True)[:2]] == ["worse", "within noise"]


@pytest.mark.parametrize(
    ("ratio", "verdict"), [(1.003, "tie"), (0.992, "tie"), (1.02, "worse"), (0.98, "better")]
)
def test_a_steady_difference_inside_the_margin_is_a_tie(ratio, verdict):
    sample = Sample("x", SECONDS, [(level, level * ratio) for level in (8, 9, 7, 8)], [(8, 8.001)])
    assert judge([sample], tie_margin=0.01)[0].verdict == verdict
