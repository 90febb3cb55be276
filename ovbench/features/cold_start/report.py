"""Cold starts, compared in words and split into their parts in a chart."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ovbench.analysis.metrics import cold_start_parts_s, metric_of
from ovbench.analysis.standings import Standing
from ovbench.analysis.statistics import CONFIDENCE, ratio_from_logs
from ovbench.part import Part
from ovbench.report.conclusion import contenders_of
from ovbench.report.contents import Report, caption
from ovbench.schema.finding import bends_timings
from ovbench.schema.trial import Trial

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_KEY = "cold_start_s"
_PARTS = ("imports", "load", "first request")


def _starts(standing: Standing, report: Report) -> list[tuple[float, float, float]]:
    """Of the processes behind its row."""
    processes: dict[str, list[Trial]] = defaultdict(list)
    own = {reading.trial.process_id for reading in standing.lead.measured}
    for trial in report.analysed.result_of(standing.first).trials:
        if trial.process_id in own:
            processes[trial.process_id].append(trial)
    return list(filter(None, map(cold_start_parts_s, processes.values())))


def _first_output(standing: Standing) -> str:
    """An embedder or a reranker writes no tokens."""
    return "first result" if standing.lead.kind in ("embedding", "reranking") else "first token"


def _sentences(report: Report) -> Iterator[str]:
    contenders = contenders_of(report)
    # A result of format 1 has only the load.
    key = _KEY if any(one.lead[_KEY] for one in contenders) else "load_s"
    timed = sorted((one for one in contenders if one.lead[key]), key=lambda one: one.lead[key])
    if not (
        others := [one for one in timed if one.first["compile_cache"] != timed[0].first["compile_cache"]]
    ):
        return
    quick, slow = timed[0], others[0]
    said = f"{quick.lead[key]:.2f} s for {quick.short_name}, and {slow.lead[key]:.2f} s for {slow.short_name}"
    if key != _KEY:
        yield f"Loading takes {said}."
        return
    quick_logs, slow_logs = (
        [math.log(sum(parts)) for parts in _starts(one, report)] for one in (quick, slow)
    )
    ratio = ratio_from_logs(quick_logs, slow_logs, CONFIDENCE, paired=False)
    if ratio.low is None:
        verdict = ", but a single process cannot show a difference"
    elif ratio.low <= 1:
        verdict = ", which cannot be told apart"
    elif any(map(bends_timings, [*quick.warnings, *slow.warnings])):
        verdict = ", but that is not certain, since the figures carry a warning"
    else:
        verdict = f": {ratio.value:.2f} times as fast (95% interval {ratio.low:.2f} to {ratio.high:.2f})"
    yield f"From starting the process, the {_first_output(quick)} takes {said}{verdict}."


def _charts(report: Report) -> Iterator[tuple[str, "Chart"]]:
    from ovbench.report.charts.bars import Bar, Panel, bar_chart, swatch, whisker_key
    from ovbench.report.charts.style import COLOURS, first_of, room_for

    timed = [one for one in report.standings if one.lead[_KEY]]
    if len(timed) < 2 and not any(one.first["compile_cache"] != "off" for one in timed):
        return
    shown = timed[: room_for(len(timed))]
    parts = [list(map(statistics.fmean, zip(*_starts(one, report), strict=True))) for one in shown]
    best = min(shown, key=lambda one: one.lead[_KEY])
    title = (
        f"{best.short_name} gives its {_first_output(best)} {best.lead[_KEY]:.2f} s after the process starts"
    )
    note = f"With the model's files in the system's disk cache. {first_of(len(shown), len(timed), 'cases')}"
    bars = [
        [Bar(row[_KEY], COLOURS[0], row[f"{_KEY}_low"], row[f"{_KEY}_high"], parts=own)]
        for row, own in zip((one.lead for one in shown), parts, strict=True)
    ]
    legend = [*map(swatch, COLOURS, _PARTS), *whisker_key({True for (bar,) in bars if bar.low})]
    captions = [caption(report.analysed, [one.first for one in shown]), note]
    yield (
        "cold_start",
        bar_chart(title, captions, [one.short_name for one in shown], [Panel(metric_of(_KEY), bars)], legend),
    )


PART = Part(answer=_sentences, charts=_charts)
