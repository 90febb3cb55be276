"""Rows, comparisons and words agree, in every kind of result."""

import dataclasses
import json
import random
import re
import statistics
from collections import Counter

import pytest

from ovbench.analysis import catalogue
from ovbench.analysis.analyse import analyse
from ovbench.analysis.case_summaries import compare_summaries
from ovbench.analysis.catalogue import headlines, is_key
from ovbench.analysis.merging import analyse_together
from ovbench.analysis.metrics import Headline, Metric
from ovbench.analysis.rows import is_number
from ovbench.analysis.selection import select
from ovbench.analysis.statistics import widened_confidence
from ovbench.cli.main import main
from ovbench.features.quality.change import change_from, change_from_reference
from ovbench.pipelines.text import metrics as text_metrics
from ovbench.pipelines.text import report as text_report
from ovbench.report.chart_files import charts_for
from ovbench.report.charts.described import described_chart
from ovbench.report.charts.style import house_style
from ovbench.report.contents import Report
from ovbench.schema.axes import CASE_AXES, WORKLOAD_AXES
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.record import Stored
from ovbench.store.reader import read_store
from tests.builders import case, generation, save, stored, timed, workload
from tests.commands import ROOT
from tests.report.samples import FIXED, holding, quality, speeds, sweep, under_load

FROZEN = sorted(path.parent for path in (ROOT / "tests/release/frozen").glob("*/*/run.json"))
RESULTS = {
    **{f"{folder.parent.name}-{folder.name}": read_store(folder) for folder in FROZEN},
    "example": read_store(ROOT / "results/example"),
    "sweep": sweep(),
    "scored sweep": quality(with_speed=True),
    "scores": quality(with_speed=False),
    "two curves": under_load(("a", "b")),
}
# These two stand for whichever properties or scheduler settings a case has.
CASE_KEYS = {axis.key for axis in CASE_AXES} - {"set", "scheduler_config"}
DECIMAL = re.compile(r"(?<![\w.])\d[\d,]*\.\d+(?![\w.]*\d)")
every_result = pytest.mark.parametrize("name", RESULTS)


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers_in(item)]
    return [value] if is_number(value) else []


def step_times(operators):
    """Add up a profile's groups, for each row and phase."""
    totals = Counter()
    for group in operators:
        totals[group["row"], group["phase"]] += group["ms"]
    return list(totals.values())


def known_figures(report):
    """Gather the figures of all rows, and those of every comparison that the report may make."""
    figures = numbers_in([row.values for row in report.analysed.all_rows])
    printed = report.as_json("")
    figures += numbers_in([printed.get(table) for table in ("tuning", "operators", "changes")])
    figures += step_times(printed.get("operators", []))
    scored = [row for row in report.analysed.of_kind("quality") if row["perplexity"]]
    changes = [change_from(a, b) for a in scored for b in scored] + list(map(change_from_reference, scored))
    for change in filter(None, changes):
        figures += [change.low, change.high, change.low and (change.high - change.low) / 2]
    perplexities = [row["perplexity"] for row in report.analysed.of_kind("quality") if row["perplexity"]]
    figures += [b / a - 1 for a in perplexities for b in perplexities]
    for count in range(1, len(report.summaries)):
        confidence = widened_confidence(count)
        figures.append(confidence)
        for a in report.summaries:
            for b in report.summaries:
                for key in headlines(a.kind):
                    if comparison := compare_summaries(a, b, key, confidence):
                        figures += [comparison.speed_up, comparison.speed_up_low, comparison.speed_up_high]
    return [abs(figure) for figure in figures if figure is not None]


def strangers(texts, figures):
    """List the decimal numbers that are no known figure, as it is or as a percentage."""
    found = []
    for text in texts:
        for written in DECIMAL.findall(text):
            digits = len(written.partition(".")[2])
            shown = {f"{figure * scale:,.{digits}f}" for figure in figures for scale in (1, 100)}
            if written not in shown:
                found.append((written, text))
    return found


@every_result
def test_each_axis_is_a_key_of_every_row_and_each_key_is_in_the_catalogue(name):
    for row in analyse(RESULTS[name]).all_rows:
        of_workloads = {axis.key for axis in WORKLOAD_AXES} if row.kind != "quality" else set()
        assert row.values.keys() >= CASE_KEYS | of_workloads
        assert [key for key in row.values if not is_key(key)] == []
        with pytest.raises(KeyError, match="decode_toks"):
            row["decode_toks"]


@pytest.mark.charts
@every_result
def test_each_figure_in_a_sentence_a_title_or_the_overview_is_a_rows_or_a_comparisons(name):
    report = Report(analyse(RESULTS[name]))
    with house_style():
        titles = [chart.title for _, chart in charts_for(report) if chart]
    cells = [cell for line in report.overview.table.cells for cell in line] if report.overview else []
    assert strangers([*report.conclusion, *titles, *cells], known_figures(report)) == []


def test_that_check_sees_a_figure_that_is_not():
    assert [number for number, _ in strangers(["736.4 against 1,747.5"], [1747.52])] == ["736.4"]


@every_result
def test_each_warning_reaches_the_conclusion(name):
    added = [Finding(code=f"made-up-{number}", severity="warning", message="Beware.") for number in range(5)]
    record = RESULTS[name].record
    result = Stored(record.model_copy(update={"findings": (*record.findings, *added)}), RESULTS[name].trials)
    report = Report(analyse(result))
    warned = [finding.code for finding in report.analysed.findings if finding.severity != "info"]
    assert len(warned) >= len(added)
    assert [code for code in warned if code not in report.conclusion[-1]] == []


def test_a_report_compare_and_the_gate_give_one_ratio_for_one_pair(tmp_path, capsys):
    chance = random.Random(0)
    entries = []
    for label, slowness in (("a", 1), ("b", 3)):
        for *entry, fields in timed(case(label), FIXED, rounds=4, repeats=5):
            times = (slowness * ms * chance.lognormvariate(0, 0.2) for ms in (100, 10))
            entries.append((*entry[:2], generation(*times), fields))
    folder = save(stored(entries), tmp_path / "run")
    report = Report(analyse(read_store(folder)))
    a, b = report.analysed.rows
    main(["compare", str(folder), "--fail-slower", "5%", "--json"])
    printed = json.loads(capsys.readouterr().out)
    main(["compare", str(folder)])
    table = capsys.readouterr().out
    for key, expected in (
        ("decode_tok_s", b["decode_tok_s"] / a["decode_tok_s"]),
        ("ttft_ms", a["ttft_ms"] / b["ttft_ms"]),
    ):
        (failure,) = [failure for failure in printed["gate"]["failures"] if failure["metric"] == key]
        pooled = next(comparison for comparison in printed["comparisons"] if comparison["metric"] == key)
        summary = report.summary_records[1]
        assert [summary[f"{key}_speedup"], pooled["speedup"], failure["speedup"]] == pytest.approx(
            [expected] * 3
        )
        for end in ("low", "high"):
            assert summary[f"{key}_speedup_{end}"] == pytest.approx(pooled[f"speedup_{end}"])
        assert f"{expected:.3f}x" in table


@pytest.mark.parametrize("name", ["1-tune", "2-tune"])
def test_tune_concludes_with_the_figures_of_its_rows(name):
    report = Report(analyse(RESULTS[name]))
    final = report.analysed.record.tuning.final
    gains = report.as_json("")["tuning"]["gains"]
    assert bool(gains) == bool(final)
    for key, gain in gains.items():
        for side, case_id in (("defaults", final.defaults_id), ("tuned", final.tuned_id)):
            figures = [row[key] for row in report.analysed.rows if row.case_id == case_id]
            assert gain[side] == pytest.approx(statistics.geometric_mean(figures))


def test_a_widened_interval_has_its_true_confidence():
    assert "(97.5% interval" in Report(analyse(speeds({"a": 10, "b": 20, "c": 40}))).conclusion[0]


def test_where_selects_load_rows_by_any_setting_of_their_case():
    def on(cores):
        result = under_load()
        (old,) = result.record.cases
        new = case(properties={"SCHEDULING_CORE_TYPE": cores})
        trials = tuple(
            trial.model_copy(update={"case_id": new.id}) for trial in result.trials if trial.case_id == old
        )
        return Stored(result.record.model_copy(update={"cases": {new.id: new}}), trials)

    merged = analyse_together({"p": on("PCORE_ONLY"), "e": on("ECORE_ONLY"), "any": sweep()})
    kept = select(merged, ["core_type=pcore"]).all_rows
    assert [(row["result"], row["core_type"]) for row in kept] == [("p", "pcore")] * 3


@pytest.mark.charts
def test_the_memory_of_a_process_is_drawn_by_length_only_where_each_had_its_own():
    def result(process_of):
        entries = []
        for length in (64, 512):
            fields = {"process_id": process_of(length), "memory": holding(length)}
            asked = workload(f"in{length}", input_tokens=length)
            entries.append((case(), asked, generation(input_tokens=length), fields))
        return analyse(stored(entries))

    with house_style():
        with pytest.raises(InputError, match="--isolate"):
            described_chart(result(lambda _: "shared"), "input_tokens", "peak_rss_mb", None)
        _, chart = described_chart(result(str), "input_tokens", "peak_rss_mb", None)
    assert list(chart.figure.axes[0].lines[0].get_ydata()) == [64, 512]


@pytest.fixture
def with_a_new_headline(monkeypatch):
    """Add a metric as the manual says."""
    headline = Headline("longest gap", "is the smoothest", "the shortest gaps")
    metric = Metric(
        "longest_ms", "Longest gap", "ms", "lower", formula=lambda view: max(view.gaps_ms), headline=headline
    )
    metrics = (*text_metrics.METRICS, metric)
    monkeypatch.setattr(text_metrics, "METRICS", metrics)
    monkeypatch.setattr(text_report, "PART", dataclasses.replace(text_report.PART, metrics=metrics))
    caches = (catalogue.speed_metrics, catalogue.headlines, catalogue.metric_of, catalogue.is_key)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@pytest.mark.charts
def test_a_new_headline_is_ranked_compared_and_gated(with_a_new_headline, tmp_path, capsys):
    folder = save(speeds({"a": 100, "b": 50}), tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    assert main(["compare", str(folder), "--fail-slower", "5%"]) == 1
    assert "The longest gap of B measured" in capsys.readouterr().out
    assert main(["history", str(tmp_path), "--fail-slower", "5%"]) == 0
    assert "longest gap of a" in " ".join(capsys.readouterr().out.split())
