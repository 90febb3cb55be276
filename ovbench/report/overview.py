"""The one table: a line for each case, with speed, memory and quality side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.metrics import further_metrics, main_key, metric_of, speed_metrics
from ovbench.analysis.names import Values, is_number, marked
from ovbench.analysis.rows import SpeedRow, one_mode
from ovbench.analysis.standings import Standing, lead_in_words
from ovbench.report.tables import Table, span_column
from ovbench.schema.axes import AXES, trait_word
from ovbench.schema.errors import InputError
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.plan import nearest_key
from ovbench.schema.text import excerpt

_MOST_LENGTHS = 6
_MAY_DIFFER_UNASKED = ("weights", "threads", "attention", "inference_precision", "kv_precision")
_OF_A_WORKLOAD = ("input_tokens", "workload", "prompt_id")
_OF_A_CASE = (
    *(f"{key}_{what}" for key in ("decode_tok_s", "latency_ms") for what in ("speedup", "verdict")),
    *("loops_in", "perplexity", "perplexity_change", "acc"),
)
_OTHER_KEYS = (
    *_OF_A_CASE,
    *("case", "host", "label", "model", "workload", "prompt_id", "mode", "size_mb", "date"),
    *("openvino_version", "pipeline", "execution_device", "inference_precision"),
)
_HEADINGS = {
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    "latency_ms": "latency ms",
    "items_per_s": "items /s",
    "real_time_factor": "real-time factor",
    "decode_tok_s": "decode tok/s",
    "peak_rss_mb": "peak MiB",
    "size_mb": "size MiB",
    "kv_precision": "KV cache",
    "inference_precision": "infers in",
}


class Cell(NamedTuple):
    heading: str
    text: str
    values: Values
    """What overview.csv has for it."""


@dataclass(frozen=True)
class Overview:
    table: Table
    records: list[Values]
    legend: str


def checked_columns(typed: str | None) -> list[str]:
    """Of --columns. It needs no result, so that a mistake shows before measuring."""
    keys = [key.strip().replace("-", "_") for key in (typed or "").split(",") if key.strip()]
    for key in keys:
        if key not in (known := [*speed_metrics(), *further_metrics(), *AXES, *_OTHER_KEYS]):
            raise InputError(
                f'--columns: there is no column "{excerpt(key)}".',
                f"The nearest one is {nearest_key(key, known)}.",
            )
    return list(dict.fromkeys(keys))


def overview_of(analysed: Analysed, standings: Sequence[Standing], columns: Sequence[str]) -> Overview | None:
    if not standings:
        return None
    lengths, left_out = _lengths(standings)
    by_row = any(key in _OF_A_WORKLOAD for key in columns)
    lines: list[list[Cell]] = []
    for one, usual in zip(standings, _usual(analysed, standings, lengths), strict=True):
        lines += _with_columns(one, usual, columns, lengths, by_row) if columns else [[_name(one), *usual]]
    shown = [
        cells
        for cells in zip(*lines, strict=True)
        if columns or any(cell.text not in ("", "-") for cell in cells)
    ]
    table = Table(
        [cells[0].heading for cells in shown],
        [any(is_number(next(iter(cell.values.values()))) for cell in cells) for cells in shown],
        [[cell.text for cell in line] for line in zip(*shown, strict=True)],
    )
    records = [
        {key: value for cell in line for key, value in cell.values.items()}
        for line in zip(*shown, strict=True)
    ]
    figures = "TPOT and decode speed" if standings[0].kind in LANGUAGE_KINDS else "The figures"
    notes = [
        "" if by_row else f"{figures} are those of {lead_in_words(standings)}.",
        f"TTFT is shown for {len(lengths)} of {len(lengths) + left_out:,} workloads." * bool(left_out),
        "~: an estimate." * any(cell.text.startswith("~") for line in lines for cell in line[1:]),
        *(() if columns else _usual_notes(analysed, standings)),
    ]
    return Overview(table, records, " ".join(filter(None, notes)))


def _lengths(standings: Sequence[Standing]) -> tuple[dict[str, str], int]:
    """The workloads that get a column of TTFT, with its heading; and how many do not."""
    rows = next((one for one in standings if one.ranked), standings[0]).side.rows
    timed = sorted(
        (row for row in one_mode(rows) if row["ttft_ms"]), key=lambda row: row["input_tokens"] or 0
    )
    step = max(1, (len(timed) - 1) / (_MOST_LENGTHS - 1))
    kept = [timed[round(number * step)] for number in range(min(len(timed), _MOST_LENGTHS))]
    headings = {row["workload"]: f"TTFT ms {_length_name(row)}" for row in kept}
    return headings, len(timed) - len(kept)


def _length_name(row: SpeedRow) -> str:
    length = row.workload.input_tokens
    return f"{length:,}-token" if row["workload"] == f"in{length}" else excerpt(row["workload"], 24)


def _name(standing: Standing) -> Cell:
    text = marked(standing.short_name, [] if standing.ranked else ["other prompts"])
    return Cell("case", text, {key: standing.first[key] for key in ("case", "host")})


def _cell(row: SpeedRow | None, key: str) -> Cell:
    value, metric = row.values.get(key) if row else None, metric_of(key)
    text = metric.show(value) if value is None or is_number(value) else str(value)
    estimated = row and value is not None and key in row["estimates"]
    return Cell(_HEADINGS.get(key) or metric.heading, "~" * bool(estimated) + text, {key: value})


def _chosen(standing: Standing, keys: Sequence[str], lengths: dict[str, str]) -> Iterator[Cell]:
    by_name = {row["workload"]: row for row in one_mode(standing.side.rows)}
    for key in keys:
        if key == "ttft_ms":
            for name, heading in lengths.items():
                cell = _cell(standing.leads.get(key) if len(lengths) == 1 else by_name.get(name), key)
                yield Cell(heading, cell.text, {f"{key}@{name}": cell.values[key]})
        elif key in speed_metrics() and metric_of(key).unit == "MiB":
            yield _cell(standing.at_its_most(key), key)
        else:
            yield _cell(standing.lead, key)


def _with_columns(
    standing: Standing, usual: Sequence[Cell], columns: Sequence[str], lengths: dict[str, str], by_row: bool
) -> Iterator[list[Cell]]:
    of_case = {key: cell for cell in usual for key in cell.values if key in _OF_A_CASE}
    for row in one_mode(standing.side.rows) if by_row else [None]:
        line = [_name(standing)]
        for key in columns:
            if key in of_case:
                line.append(of_case[key])
            elif key != "case":
                line += [_cell(row, key)] if row else _chosen(standing, [key], lengths)
        yield line


def _usual(
    analysed: Analysed, standings: Sequence[Standing], lengths: dict[str, str]
) -> Iterator[list[Cell]]:
    """The cells of each case, after its name."""
    unasked = [key for key in _MAY_DIFFER_UNASKED if _differs_unasked(standings, key)]
    several_baselines = len({id(one.baseline) for one in standings if one.baseline}) > 1
    keys, main = analysed.parts[0].overview_keys, main_key(analysed.record.kind)
    spread = span_column([one.lead for one in standings], main)
    for one in standings:
        ends = {key: one.lead[key] for key in (f"{main}_low", f"{main}_high", "interval_basis")}
        yield [
            *_chosen(one, [*unasked, *keys], lengths),
            Cell(spread.heading, spread.cell(one.lead), ends),
            *(_against_baseline(one, several_baselines) if len(standings) > 1 else ()),
            *_chosen(one, ["peak_rss_mb", "device_memory_mb", "size_mb"], lengths),
            *(cell for part in analysed.parts for cell in part.overview(analysed, one)),
        ]


def _against_baseline(standing: Standing, several_baselines: bool) -> Iterator[Cell]:
    main = main_key(standing.kind)
    gain, base = standing.speed_ups.get(main), standing.baseline
    if several_baselines:
        yield Cell("baseline", base.short_name if base else "-", {"baseline": base and base.first["case"]})
    times = gain.times if gain else 1.0 if standing.is_baseline else None
    verdict = gain.verdict if gain else "baseline" if standing.is_baseline else None
    yield Cell("speed-up", f"{times:.2f}x" if times else "-", {f"{main}_speedup": times})
    yield Cell("verdict", verdict or "-", {f"{main}_verdict": verdict})


def _differs_unasked(standings: Sequence[Standing], key: str) -> bool:
    """And so does not show in the names."""
    values = [one.lead[key] for one in standings]
    is_named = (
        value is None or trait_word(key, value) in one.first["case"]
        for one, value in zip(standings, values, strict=True)
    )
    return len(set(values) - {None}) > 1 and not all(is_named)


def _usual_notes(analysed: Analysed, standings: Sequence[Standing]) -> Iterator[str]:
    gains = [gain for one in standings if (gain := one.speed_ups.get(main_key(one.kind)))]
    bases = {one.lead["interval_basis"] for one in standings}
    if "single-process" in bases:
        yield "A range is that of the trials in one process; --rounds 3 gives an interval."
    if any(gain.verdict == "inconclusive" for gain in gains):
        yield "Inconclusive: these rounds cannot show a difference. More may, and so may `ovbench compare`."
    if not all(one.ranked for one in standings):
        yield "Other prompts: it ran other texts or lengths, and its figures are those of its own first one."
    if not all(gain.paired for gain in gains):
        yield "Not all cases ran side by side, so differences between machines or times are in the speed-up."
    for part in analysed.parts:
        yield from part.overview_notes(analysed)
