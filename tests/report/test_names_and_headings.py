"""A name, a heading or a title says what stands under it, and nothing else."""

import pytest

import ovbench
from ovbench.analysis.analyse import analyse
from ovbench.analysis.merging import analyse_together
from ovbench.analysis.row_names import rows_in_words
from ovbench.cli.show import show_table
from ovbench.report.chart_files import charts_for
from ovbench.report.charts.style import house_style
from ovbench.report.conditions import caption
from ovbench.report.contents import Report
from ovbench.report.sheets import data_sheets, overview_sheet
from ovbench.report.tables import short_heading
from ovbench.schema.description import Description, Served
from ovbench.schema.load import Slo
from ovbench.schema.trial import Process
from tests.builders import case, save, stored, timed, workload
from tests.report.samples import FIXED, holding, speeds, under_load, variant

IN_32, IN_256 = (workload(f"in{n}", input_tokens=n, mode="fixed", max_new_tokens=8) for n in (32, 256))


def two_models():
    entries = []
    for label in ("small", "large"):
        for weights in ("int8", "int4"):
            entries += timed(variant(weights, label), IN_32, input_tokens=32)
            entries += timed(variant(weights, label), IN_256, input_tokens=256)
    return stored(entries)


def beside_a_server():
    llama = case("llama")
    served = Served(kind="llama-server", model=llama.model, model_file="smol-Q8_0.gguf", weights="q8_0")
    process = Process(load_s=1, memory=holding(500), description=Description(backend="", server=served))
    entries = []
    for *entry, fields in timed(variant("int8", "ov"), IN_256, 62.8, 451):
        entries.append((*entry, {**fields, "memory": holding(500)}))
    for *entry, fields in timed(llama, IN_256, 26.5, 607, clock="client"):
        entries.append((*entry, {**fields, "process": process}))
    return analyse(stored(entries))


def chart_of(analysed, name):
    with house_style():
        return next(chart for chart_name, chart in charts_for(Report(analysed)) if chart_name == name)


def legend_of(chart):
    return [text.get_text() for text in chart.figure.legends[0].get_texts()]


def test_a_model_beside_a_server_is_one_table_at_100_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    overview = Report(beside_a_server()).overview
    show_table(overview.table)
    assert sum("──" in line for line in capsys.readouterr().out.splitlines()) == 1
    assert "llama serves smol-Q8_0.gguf." in overview.legend
    assert [record["model_file"] for record in overview.records] == [None, "smol-Q8_0.gguf"]


def test_the_clients_clock_is_in_the_legend_and_the_caption_and_in_no_name():
    report = Report(beside_a_server())
    assert [summary.name for summary in report.summaries] == ["ov", "llama"]
    assert "The client's clock timed llama," in report.overview.legend
    assert "client clock for llama" in caption(report.analysed)


def test_a_caption_names_the_attention_backend_that_was_asked_for():
    asked = case(properties={"ATTENTION_BACKEND": "SDPA"})
    assert "SDPA attention" in caption(analyse(stored(timed(asked, FIXED))))
    assert "attention" not in caption(analyse(stored(timed(case(), FIXED))))


def test_chosen_columns_are_headed_like_the_usual_ones():
    keys = ["input_tokens", "peak_rss_mb", "load_s", "valid_share", "threads", "lora", "kv_cache_tokens"]
    assert [short_heading(key) for key in keys] == [
        "input tokens",
        "peak MiB",
        "load time s",
        "valid answers",
        "threads",
        "LoRA adapter",
        "KV cache size tokens",
    ]


@pytest.mark.parametrize("columns", [(), ("input_tokens", "ttft_ms", "decode_tok_s_speedup"), ("weights",)])
def test_the_workbook_has_the_model_and_its_format_in_columns_of_their_own(columns):
    report = Report(analyse(two_models()), columns=columns)
    for sheet in [overview_sheet(report), *data_sheets(report, [])]:
        if sheet.name != "Findings":
            assert list(sheet.headings.values())[:3] == ["Case", "Model", "Weights"], sheet.name
            assert (sheet.records[-1]["label"], sheet.records[-1]["weights"]) == ("large", "int4")


def test_the_workbook_does_not_repeat_a_name():
    assert "label" not in overview_sheet(Report(analyse(speeds({"a": 20, "b": 50})))).headings


def test_a_finding_names_the_model_of_each_case():
    rows = [row for row in analyse(two_models()).rows if (row["label"], row["workload"]) == ("large", "in32")]
    assert rows_in_words(rows) == '"in32" on large int8, "in32" on large int4'


def test_a_ttft_stands_only_under_its_own_workload():
    short = stored(
        [*timed(case("a"), IN_32, ttft_ms=32, noise=0), *timed(case("b"), IN_32, ttft_ms=40, noise=0)]
    )
    long = stored(timed(case("c"), IN_256, ttft_ms=256, noise=0))
    records = Report(analyse_together({"short": short, "long": long})).overview.records
    assert [record["ttft_ms@in32"] for record in records] == pytest.approx([32, 40, None])
    assert [record["ttft_ms@in256"] for record in records] == pytest.approx([None, None, 256])


def test_a_notebook_chooses_rows_as_the_command_does(tmp_path):
    folder = save(two_models(), tmp_path / "r")
    results = ovbench.read_results(folder, where="input_tokens=256")
    assert [row["input_tokens"] for row in results.rows] == [256] * 4
    assert "only input_tokens=256" in results.chart(x="label", hue="weights").texts[1].get_text()
    assert len(ovbench.read_results(folder, where=["input_tokens=256", "weights=int4"]).rows) == 2
    with pytest.raises(ovbench.InputError, match="leaves no row"):
        ovbench.read_results(folder, where="weights=fp16")


def with_loads(result, **changes):
    """The same trials, under levels that differ in these fields."""
    entries = []
    for trial in result.trials:
        load = result.record.loads[trial.workload_id].model_copy(update=changes)
        entries.append((result.record.cases[trial.case_id], load, trial.payload))
    return entries


@pytest.mark.parametrize(
    ("labels", "slo", "title"),
    [
        (["m"], Slo(ttft_ms=200), "The highest load that met the SLO was 4 users, at 400 tokens/s"),
        (["a", "b"], Slo(ttft_ms=200), "Within the SLO, a reached 4 users, at 400 tokens/s"),
        (["m"], Slo(ttft_ms=1), "No load met the SLO"),
        (["m"], None, "Under load, throughput reaches 1,600 tokens/s"),
    ],
)
def test_the_title_of_a_load_chart_is_the_answer_within_the_slo(labels, slo, title):
    result = stored(with_loads(under_load(labels), slo=slo), workloads={FIXED.id: FIXED})
    assert chart_of(analyse(result), "load").title == title


def test_a_load_curve_has_one_name_in_the_chart_and_the_conclusion():
    by_rate = with_loads(under_load(), concurrency=None, rate=2)[:1]
    analysed = analyse(stored([*with_loads(under_load()), *by_rate], workloads={FIXED.id: FIXED}))
    assert legend_of(chart_of(analysed, "load"))[:2] == ["m", "m, by rate"]
    assert Report(analysed).conclusion[1].startswith("Under load, m, by rate reached")


def test_every_entry_of_a_legend_has_a_text():
    one, two = (workload(mode="fixed", max_new_tokens=8, batch=batch) for batch in (1, 2))
    analysed = analyse(stored([*timed(case(), one, cache="warm"), *timed(case(), two)]))
    assert legend_of(chart_of(analysed, "speed_by_batch")) == ["warm cache", "the rest", "95% interval"]


def test_the_ends_of_an_interval_have_short_headings():
    assert [short_heading(key) for key in ("decode_tok_s_low", "ttft_ms_high")] == [
        "decode tok/s low",
        "TTFT ms high",
    ]
