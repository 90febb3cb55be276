"""Choose the sheets of the workbook and their columns. They are for people; the CSV files have every key.

A record is one line of a sheet, as a dict. Name columns say what a line is about, and figures follow them.
A case is a model with its device and settings, a row has its figures for one workload, and a trial is one
timed call.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovbench.analysis.catalogue import all_metrics, headlines, metric_of, trial_metrics
from ovbench.analysis.row_names import prompt_in_words
from ovbench.analysis.rows import Values, any_has
from ovbench.report.contents import Report
from ovbench.report.tables import columns_of
from ovbench.schema.axes import CASE_AXES

_NAME_KEYS = ("workload", "level", "mode")
_TRIAL_NAME_KEYS = ("prompt_id", "round", "phase")
# The optional names have a column only where they tell lines apart.
_OPTIONAL_NAME_KEYS = ("result", "host", "source", "turn")
# What a case's name is made of. A filter or a pivot table needs each of these in a column of its own.
_CASE_PART_KEYS = ("label", *(axis.key for axis in CASE_AXES))
_OPTIONAL_TRIAL_NAME_KEYS = ("batch", "depth", "beams", "thinking", "concurrency", "rate", "speed", "cache")
_SPEED_FIGURES = (
    "input_tokens",
    "cached_depth",
    "output_tokens",
    "prefill_tok_s",
    "total_tok_s",
    "answer_repeat_4gram",
    "tail_repeat_4gram",
    "valid_share",
    "acceptance_rate",
    "peak_rss_mb",
    "device_memory_mb",
)
_TRIAL_FIGURES = (
    "input_tokens",
    "cached_depth",
    "output_tokens",
    "ttft_ms",
    "decode_tok_s",
    "total_tok_s",
    "e2e_ms",
    "latency_ms",
    "outcome",
    "error",
)
_THOUGHT_FIGURES = ("first_answer_ms", "thinking_tokens", "thought_repeat_4gram")
_WORDS_BY_COMPARISON_SUFFIX = {
    "_speedup": "speed-up (times)",
    "_speedup_low": "speed-up, low end of its interval (times)",
    "_speedup_high": "speed-up, high end of its interval (times)",
    "_verdict": "verdict",
}


class Sheet(NamedTuple):
    name: str
    headings: dict[str, str]
    """The heading of each column in order, by the key that the records have for it."""
    records: Sequence[Values]


def overview_sheet(report: Report) -> Sheet | None:
    """Return the report's main table as a sheet, or None where the report has no such table."""
    if not report.overview:
        return None
    records = _with_case_parts(report, report.overview.records)
    keys = columns_of(records)
    if not _differs(records, "host"):
        keys = [key for key in keys if key != "host"]
    prompt_by_workload = {row["workload"]: prompt_in_words(row) for row in report.analysed.rows}
    headings = _headings(keys, records)
    for key in headings:
        # A key such as "ttft_ms@in1024" is a figure of one workload.
        figure, _, workload = key.partition("@")
        if workload:
            headings[key] = f"{_heading(figure)}, {prompt_by_workload[workload]}"
    return Sheet("Overview", headings, records)


def _with_case_parts(report: Report, records: Sequence[Values]) -> list[Values]:
    """Put the model and the settings in which the timed cases differ after the name of each record's case."""
    values_by_place = {summary.first.place: summary.first.values for summary in report.summaries}
    part_keys = _case_part_keys(list(values_by_place.values()))
    extended = []
    for record in records:
        values = values_by_place[record["host"], record["case"]]
        parts = {key: values.get(key) for key in part_keys}
        extended.append({"case": record["case"], **parts, **record})
    return extended


def _case_part_keys(records: Sequence[Values]) -> list[str]:
    """Return the keys of the model and the settings in which records differ, unless one is the whole name."""
    keys = []
    for key in _CASE_PART_KEYS:
        is_whole_name = all(record.get(key) == record["case"] for record in records)
        if _differs(records, key) and not is_whole_name:
            keys.append(key)
    return keys


def data_sheets(report: Report, trials: Sequence[Values]) -> Iterator[Sheet]:
    """Yield the sheets of cases, speed, any other kind of row (such as quality), findings and trials."""
    analysed = report.analysed
    if len(report.summaries) > 1:
        cases = _with_case_parts(report, report.summary_records)
        suffixes = tuple(_WORDS_BY_COMPARISON_SUFFIX)
        comparison_keys = [key for key in columns_of(cases) if key.endswith(suffixes)]
        yield from _sheet_if_filled(report, "Cases", cases, _name_keys(cases), ["baseline", *comparison_keys])

    records = [row.values for row in analysed.rows]
    thought_figures = _THOUGHT_FIGURES if any_has(analysed.rows, "thinking_tokens") else ()
    figures = [*thought_figures, *_main_figures(report), *_SPEED_FIGURES, "warnings"]
    yield from _sheet_if_filled(report, "Speed", records, _name_keys(records), figures)

    metric_keys = all_metrics()
    for kind, rows in analysed.by_kind().items():
        records = [row.values for row in rows]
        figures = [key for key in columns_of(records) if key in metric_keys]
        figures.append("warnings")
        yield from _sheet_if_filled(report, kind.capitalize(), records, _name_keys(records), figures)

    if analysed.findings:
        findings = [finding.model_dump() for finding in analysed.findings]
        yield Sheet("Findings", _headings(["severity", "code", "message", "remedy"], findings), findings)

    name_keys = _name_keys(trials)
    name_keys += [key for key in _OPTIONAL_TRIAL_NAME_KEYS if _differs(trials, key)]
    name_keys += _TRIAL_NAME_KEYS
    yield from _sheet_if_filled(report, "Trials", trials, name_keys, (*thought_figures, *_TRIAL_FIGURES))


def _sheet_if_filled(
    report: Report,
    name: str,
    records: Sequence[Values],
    name_keys: Sequence[str],
    default_figures: Sequence[str],
) -> Iterator[Sheet]:
    """Yield one sheet with the figures of --columns or else `default_figures`, or none if all are empty."""
    wanted = report.columns or default_figures
    figure_keys = [key for key in wanted if key not in name_keys]
    figure_headings = _headings(figure_keys, records)
    if figure_headings:
        yield Sheet(name, _headings(name_keys, records) | figure_headings, records)


def _main_figures(report: Report) -> Iterator[str]:
    """Yield the keys of the overview's speed figures. Those that rank the cases come with their interval."""
    kind = report.analysed.record.kind
    for metric in trial_metrics(kind):
        if metric.key in headlines(kind):
            yield from (metric.key, f"{metric.key}_low", f"{metric.key}_high")
        elif metric.in_overview:
            yield metric.key
    yield "interval_basis"


def _name_keys(records: Sequence[Values]) -> list[str]:
    differing = [key for key in _OPTIONAL_NAME_KEYS if _differs(records, key)]
    return ["case", *_case_part_keys(records), *_NAME_KEYS, *differing]


def _differs(records: Sequence[Values], key: str) -> bool:
    return len({record.get(key) for record in records}) > 1


def _headings(keys: Sequence[str], records: Sequence[Values]) -> dict[str, str]:
    """Return the headings by key, without the keys for which no record has a value."""
    headings = {}
    for key in keys:
        if any(record.get(key) not in (None, []) for record in records):
            headings[key] = _heading(key)
    return headings


def _heading(key: str) -> str:
    for suffix, words in _WORDS_BY_COMPARISON_SUFFIX.items():
        if key.endswith(suffix):
            compared = metric_of(key.removesuffix(suffix))
            return f"{compared.title}, {words}"
    metric = metric_of(key)
    if metric.unit == "share":
        return f"{metric.title} (%)"
    return metric.heading
