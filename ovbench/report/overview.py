"""The one table: a line for each case, with speed, memory and quality side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench import registry
from ovbench.analysis.case_summaries import CaseSummary, lead_in_words
from ovbench.analysis.catalogue import all_keys, is_key, main_key, metric_of, trial_metrics
from ovbench.analysis.noise import set_aside_in_words
from ovbench.analysis.row_names import engine_name, marked
from ovbench.analysis.rows import SpeedRow, Values, is_number, one_mode
from ovbench.report.part import Cell, Part
from ovbench.report.subject import Subject
from ovbench.report.tables import Table, short_heading, span_column
from ovbench.schema.axes import trait_word
from ovbench.schema.errors import InputError
from ovbench.schema.model import LANGUAGE_KINDS
from ovbench.schema.plan import nearest_key
from ovbench.schema.text import excerpt

_MOST_LENGTHS = 6
_MAY_DIFFER_UNASKED = ("weights", "threads", "attention", "inference_precision", "kv_precision")
_OF_A_WORKLOAD = ("input_tokens", "workload", "prompt_id")
_OF_A_CASE = ("loops_in", "perplexity", "perplexity_change", "acc")
_OF_A_COMPARISON = ("_speedup", "_verdict")


@dataclass(frozen=True)
class Overview:
    table: Table
    records: list[Values]
    legend: str


def checked_columns(typed: str | None) -> list[str] | None:
    """Of --columns. It needs no result, so that a mistake shows before measuring."""
    if typed is None:
        return None
    keys = [key.strip().replace("-", "_") for key in typed.split(",") if key.strip()]
    for key in keys:
        if not is_column(key):
            raise InputError(
                f'--columns: there is no column "{excerpt(key)}".',
                f"The nearest one is {nearest_key(key, _column_keys())}.",
            )
    return list(dict.fromkeys(keys))


def is_column(key: str) -> bool:
    return is_key(key) or key in _column_keys()


def _column_keys() -> list[str]:
    compared = [main_key(kind) + suffix for kind in registry.PIPELINES for suffix in _OF_A_COMPARISON]
    return [*sorted(all_keys()), *_OF_A_CASE, *compared]


def overview_of(subject: Subject, parts: Sequence[Part]) -> Overview | None:
    summaries, columns = subject.summaries, subject.columns
    if not summaries:
        return None
    lengths, left_out = _lengths(summaries)
    by_row = any(key in _OF_A_WORKLOAD for key in columns)
    lines: list[list[Cell]] = []
    for one, usual in zip(summaries, _usual(subject, parts, lengths), strict=True):
        lines += _with_columns(one, usual, columns, lengths, by_row) if columns else [[_name(one), *usual]]
    filled = [
        cells
        for cells in zip(*lines, strict=True)
        if columns or any(cell.text not in ("", "-") for cell in cells)
    ]
    shown = [cells for cells in filled if columns or cells[0].is_usual]
    table = Table(
        [cells[0].heading for cells in shown],
        [any(is_number(next(iter(cell.values.values()))) for cell in cells) for cells in shown],
        [[cell.text for cell in line] for line in zip(*shown, strict=True)],
    )
    records = [
        {key: value for cell in line for key, value in cell.values.items()}
        for line in zip(*filled, strict=True)
    ]
    figures = "TPOT and decode speed" if summaries[0].kind in LANGUAGE_KINDS else "The figures"
    notes = [
        "" if by_row else f"{figures} are those of {lead_in_words(summaries)}.",
        f"TTFT is shown for {len(lengths)} of {len(lengths) + left_out:,} workloads." * bool(left_out),
        "~: an estimate." * any(cell.text.startswith("~") for line in lines for cell in line[1:]),
        *(() if columns else _usual_notes(summaries)),
        *dict.fromkeys(note for cells in shown for cell in cells for note in cell.notes),
    ]
    return Overview(table, records, " ".join(filter(None, notes)))


def _lengths(summaries: Sequence[CaseSummary]) -> tuple[dict[str, str], int]:
    """The workloads that get a column of TTFT, with its heading; and how many do not."""
    rows = next((one for one in summaries if one.ranked), summaries[0]).side.rows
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


def _name(summary: CaseSummary) -> Cell:
    text = marked(summary.short_name, [] if summary.ranked else ["other prompts"])
    return Cell("case", text, {key: summary.first[key] for key in ("case", "host")})


def figure_cell(row: SpeedRow | None, key: str) -> Cell:
    value, metric = row[key] if row else None, metric_of(key)
    text = metric.show(value) if value is None or is_number(value) else str(value)
    estimated = row and value is not None and key in row["estimates"]
    return Cell(short_heading(key), "~" * bool(estimated) + text, {key: value})


def _chosen(summary: CaseSummary, keys: Sequence[str], lengths: dict[str, str]) -> Iterator[Cell]:
    by_name = {row["workload"]: row for row in one_mode(summary.side.rows)}
    for key in keys:
        if key == "ttft_ms":
            for name, heading in lengths.items():
                cell = figure_cell(summary.leads.get(key) if len(lengths) == 1 else by_name.get(name), key)
                yield Cell(heading, cell.text, {f"{key}@{name}": cell.values[key]})
        elif metric_of(key).of_process and metric_of(key).unit == "MiB":
            yield figure_cell(summary.at_its_most(key), key)
        else:
            yield figure_cell(summary.lead, key)


def _with_columns(
    summary: CaseSummary, usual: Sequence[Cell], columns: Sequence[str], lengths: dict[str, str], by_row: bool
) -> Iterator[list[Cell]]:
    of_case = {key: cell for cell in usual for key in cell.values if _is_of_a_case(key)}
    for row in one_mode(summary.side.rows) if by_row else [None]:
        line = [_name(summary)]
        for key in columns:
            if key in of_case:
                line.append(of_case[key])
            elif key == "case":
                continue
            elif row:
                line.append(_workload_cell(row, key, summary))
            else:
                line += _chosen(summary, [key], lengths)
        yield line


def _is_of_a_case(key: str) -> bool:
    return key in _OF_A_CASE or key.endswith(_OF_A_COMPARISON)


def _workload_cell(row: SpeedRow, key: str, summary: CaseSummary) -> Cell:
    """Make a cell for a line of one workload. A figure of a process that ran several is marked as shared."""
    cell = figure_cell(row, key)
    if not metric_of(key).of_process or row[key] is None:
        return cell
    workloads = {other["workload"] for other in summary.side.rows if other.process_ids & row.process_ids}
    if len(workloads) == 1:
        return cell
    note = "Shared: of a process that ran several workloads. --isolate gives each its own."
    return cell._replace(text=f"shared {cell.text}", notes=(note,))


def _usual(subject: Subject, parts: Sequence[Part], lengths: dict[str, str]) -> Iterator[list[Cell]]:
    """Give the cells of each case, after its name."""
    analysed, summaries = subject.analysed, subject.summaries
    unasked = [key for key in _MAY_DIFFER_UNASKED if _differs_unasked(summaries, key)]
    has_a_server = any(summary.first["server"] for summary in summaries)
    if has_a_server:
        # A server's name does not tell what runs there.
        unasked = list(dict.fromkeys(["model_file", "weights", *unasked]))
    several_baselines = len({id(one.baseline) for one in summaries if one.baseline}) > 1
    main = main_key(analysed.record.kind)
    metrics = trial_metrics(analysed.record.kind)
    # The main figure comes last, so that its interval stands beside it.
    keys = [
        metric.key for metric in metrics if (metric.in_overview or metric.headline) and metric.key != main
    ]
    keys.append(main)
    spread = span_column([one.lead for one in summaries], main)
    for one in summaries:
        ends = {key: one.lead[key] for key in (f"{main}_low", f"{main}_high", "interval_basis")}
        yield [
            *(
                [Cell("engine", engine_name(one.first), {"server": one.first["server"]})]
                if has_a_server
                else ()
            ),
            *_chosen(one, [*unasked, *keys], lengths),
            Cell(spread.heading, spread.cell(one.lead), ends),
            *(_against_baseline(one, several_baselines) if len(summaries) > 1 else ()),
            *_chosen(one, ["peak_rss_mb", "device_memory_mb", "size_mb"], lengths),
            *(cell for part in parts for cell in part.overview(analysed, one)),
        ]


def _against_baseline(summary: CaseSummary, several_baselines: bool) -> Iterator[Cell]:
    main = main_key(summary.kind)
    gain, base = summary.comparisons.get(main), summary.baseline
    if several_baselines:
        yield Cell("baseline", base.short_name if base else "-", {"baseline": base and base.first["case"]})
    times = gain.speed_up if gain else 1.0 if summary.is_baseline else None
    verdict = gain.verdict if gain else "baseline" if summary.is_baseline else None
    yield Cell("speed-up", f"{times:.2f}x" if times else "-", {f"{main}_speedup": times})
    yield Cell("verdict", verdict or "-", {f"{main}_verdict": verdict})


def _differs_unasked(summaries: Sequence[CaseSummary], key: str) -> bool:
    """Tell whether the cases differ in a setting that their names do not show."""
    values = [one.lead[key] for one in summaries]
    is_named = (
        value is None or trait_word(key, value) in one.first["case"]
        for one, value in zip(summaries, values, strict=True)
    )
    return len(set(values) - {None}) > 1 and not all(is_named)


def _usual_notes(summaries: Sequence[CaseSummary]) -> Iterator[str]:
    gains = [gain for one in summaries if (gain := one.comparisons.get(main_key(one.kind)))]
    bases = {one.lead["interval_basis"] for one in summaries}
    if "single-process" in bases:
        yield "A range is that of the trials in one process; --rounds 3 gives an interval."
    if set_aside := set_aside_in_words([row for one in summaries for row in one.side.rows]):
        yield set_aside
    if any(gain.verdict == "inconclusive" for gain in gains):
        yield "Inconclusive: these rounds cannot show a difference. More may, and so may ovbench compare."
    if not all(one.ranked for one in summaries):
        yield "Other prompts: it ran other texts or lengths, and its figures are those of its own first one."
    if not all(gain.paired for gain in gains):
        yield "Not all cases ran side by side, so differences between machines or times are in the speed-up."
