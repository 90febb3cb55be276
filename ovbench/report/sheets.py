"""What the sheets of the workbook hold. They are for people, and the CSV files have every key."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovbench.analysis.catalogue import all_metrics, headlines, metric_of, trial_metrics
from ovbench.analysis.row_names import prompt_in_words
from ovbench.analysis.rows import Values
from ovbench.report.contents import Report
from ovbench.report.tables import columns_of

_NAMES = ("case", "workload", "level", "mode")
# These have a column only where they tell lines apart.
_FURTHER_NAMES = ("result", "host", "source", "turn")
_OF_SPEED = (
    *("input_tokens", "output_tokens", "prefill_tok_s", "total_tok_s", "answer_repeat_4gram"),
    *("tail_repeat_4gram", "valid_share", "acceptance_rate", "peak_rss_mb", "device_memory_mb"),
)
_NAMES_OF_A_TRIAL = ("prompt_id", "round", "phase")
_FURTHER_NAMES_OF_A_TRIAL = ("batch", "depth", "beams", "concurrency", "rate", "speed", "cache")
_OF_A_TRIAL = (
    *("input_tokens", "output_tokens", "ttft_ms", "decode_tok_s", "total_tok_s", "e2e_ms", "latency_ms"),
    *("outcome", "error"),
)
_SUFFIXES = {
    "_speedup": "speed-up (times)",
    "_speedup_low": "speed-up, low end of its interval (times)",
    "_speedup_high": "speed-up, high end of its interval (times)",
    "_verdict": "verdict",
}


class Sheet(NamedTuple):
    name: str
    headings: dict[str, str]
    """By key."""
    records: Sequence[Values]


def overview_sheet(report: Report) -> Sheet | None:
    if not report.overview:
        return None
    records = report.overview.records
    keys = [key for key in columns_of(records) if key != "host" or _differs(records, key)]
    lengths = {row["workload"]: prompt_in_words(row) for row in report.analysed.rows}
    headings = {}
    for key, heading in _headings(keys, records).items():
        figure, _, workload = key.partition("@")
        headings[key] = f"{_heading(figure)}, {lengths[workload]}" if workload else heading
    return Sheet("Overview", headings, records)


def data_sheets(report: Report, trials: Sequence[Values]) -> Iterator[Sheet]:
    """Give each sheet its usual figures, or with --columns only those. One that has none is left out."""
    analysed = report.analysed
    if len(report.summaries) > 1:
        cases = report.summary_records
        compared = [key for key in columns_of(cases) if key.endswith(tuple(_SUFFIXES))]
        yield from _sheet(report, "Cases", cases, _names(cases), ["baseline", *compared])
    speed = [row.values for row in analysed.rows]
    yield from _sheet(report, "Speed", speed, _names(speed), [*_main_figures(report), *_OF_SPEED, "warnings"])
    for kind, rows in analysed.by_kind().items():
        records = [row.values for row in rows]
        declared = all_metrics()
        figures = [key for key in columns_of(records) if key in declared]
        yield from _sheet(report, kind.capitalize(), records, _names(records), [*figures, "warnings"])
    if findings := [finding.model_dump() for finding in analysed.findings]:
        yield Sheet("Findings", _headings(["severity", "code", "message", "remedy"], findings), findings)
    names = [*_names(trials), *(key for key in _FURTHER_NAMES_OF_A_TRIAL if _differs(trials, key))]
    yield from _sheet(report, "Trials", trials, [*names, *_NAMES_OF_A_TRIAL], _OF_A_TRIAL)


def _sheet(
    report: Report, name: str, records: Sequence[Values], names: Sequence[str], usual: Sequence[str]
) -> Iterator[Sheet]:
    figures = _headings([key for key in report.columns or usual if key not in names], records)
    if figures:
        yield Sheet(name, _headings(names, records) | figures, records)


def _main_figures(report: Report) -> Iterator[str]:
    kind = report.analysed.record.kind
    for metric in trial_metrics(kind):
        if metric.key in headlines(kind):
            yield from (metric.key, f"{metric.key}_low", f"{metric.key}_high")
        elif metric.in_overview:
            yield metric.key
    yield "interval_basis"


def _names(records: Sequence[Values]) -> list[str]:
    return [*_NAMES, *(key for key in _FURTHER_NAMES if _differs(records, key))]


def _differs(records: Sequence[Values], key: str) -> bool:
    return len({record.get(key) for record in records}) > 1


def _headings(keys: Sequence[str], records: Sequence[Values]) -> dict[str, str]:
    filled = [key for key in keys if any(record.get(key) not in (None, []) for record in records)]
    return {key: _heading(key) for key in filled}


def _heading(key: str) -> str:
    for suffix, words in _SUFFIXES.items():
        if key.endswith(suffix):
            return f"{metric_of(key.removesuffix(suffix)).title}, {words}"
    metric = metric_of(key)
    return f"{metric.title} (%)" if metric.unit == "share" else metric.heading
