"""Show an estimate as a table with a conclusion, or as JSON, and save it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.rows import Values
from ovbench.cli.console import print_text
from ovbench.cli.show import show_findings, show_paragraph, show_table
from ovbench.features.estimate.analysis import SPEED_KEYS
from ovbench.features.estimate.findings import DOES_NOT_FIT
from ovbench.features.estimate.run import Estimate
from ovbench.models.disk import nearest_existing
from ovbench.pipelines.genai.memory import memory_text
from ovbench.report.tables import Table, short_heading, to_csv
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan
from ovbench.schema.text import counted, listed
from ovbench.store.reader import RUN_FILE
from ovbench.store.report_files import PAGE, ReportFiles

_JSON_FILE = "summary.json"
_CSV_FILE = "summary.csv"
# The settings that get a column where the plan has several values, with their headings.
_SETTING_HEADINGS = {
    "device": "device",
    "threads": "threads",
    "kv_precision": "KV cache",
    "input_tokens": "input",
    "max_new_tokens": "output",
    "batch": "batch",
}


def as_json(estimate: Estimate) -> dict[str, Any]:
    depths = estimate.depths
    return {
        "rows": estimate.rows,
        "conclusion": conclusion(estimate),
        "findings": [finding.model_dump(mode="json") for finding in estimate.findings],
        "probe_layers": [depths.shallow, depths.deep] if depths else None,
        "available_mb": estimate.available_bytes / 2**20,
    }


def show(estimate: Estimate) -> None:
    print_text(f"\nEstimates for {estimate.rows[0]['label']}, not measurements", style="bold")
    show_table(_table(estimate))
    show_paragraph(" ".join(_legend(estimate)), style="dim")
    show_findings(estimate.findings)
    print_text("")
    show_paragraph(" ".join(conclusion(estimate)), style="bold")


def check_out(folder: Path) -> None:
    """Refuse a folder that cannot take the estimate, before the wait for it."""
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise _unwritable_error(folder, f"{existing} is a file")
    if (folder / RUN_FILE).exists() or (folder / PAGE).exists():
        raise InputError(
            f"{folder} holds measurements, and an estimate must not pass for one.", "Choose another --out."
        )
    ReportFiles(folder).refuse_foreign([_JSON_FILE, _CSV_FILE])


def write(estimate: Estimate, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files = ReportFiles(folder)
        files.write(_JSON_FILE, json.dumps(as_json(estimate), allow_nan=False, indent=1) + "\n")
        files.write(_CSV_FILE, to_csv(estimate.rows))
    except OSError as error:
        raise _unwritable_error(folder, str(error.strerror)) from None
    if files.held:
        raise _unwritable_error(folder, f"{files.held[0]} is open in another program")


def _unwritable_error(folder: Path, reason: str) -> InputError:
    return InputError(
        f"cannot write the estimate to {folder}: {reason}.", "Give --out a folder that you can write to."
    )


def _swept_keys(plan: Plan) -> list[str]:
    return [key for key in _SETTING_HEADINGS if len(getattr(plan, key)) > 1]


def _table(estimate: Estimate) -> Table:
    lines = []
    swept_keys = _swept_keys(estimate.plan)
    for row in estimate.rows:
        cells = {"weights": row["weights"]}
        for key in swept_keys:
            cells[_SETTING_HEADINGS[key]] = str(row[key] or "-")
        for key in ("size_mb", "peak_rss_mb"):
            cells[short_heading(key)] = f"~{row[key]:,.0f}"
        cells["needs MiB"] = f"~{row['least_memory_mb']:,.0f}"
        cells["fits"] = "yes" if row["fits"] else "no"
        cells["longest context"] = "-" if row["max_context"] is None else f"{row['max_context']:,}"
        for key in SPEED_KEYS:
            cells[short_heading(key)] = _figure_with_range(row, key)
        lines.append(cells)
    headings = list(lines[0])
    first_figure = 1 + len(swept_keys)
    numeric = [position >= first_figure for position in range(len(headings))]
    return Table(headings, numeric, [list(cells.values()) for cells in lines])


def _figure_with_range(row: Values, key: str) -> str:
    if row[key] is None:
        return "-"
    metric = metric_of(key)
    figure = f"~{metric.show(row[key])}"
    if row[f"{key}_low"] is None:
        return figure
    return f"{figure} ({metric.show(row[f'{key}_low'])}-{metric.show(row[f'{key}_high'])})"


def _legend(estimate: Estimate) -> Iterator[str]:
    """Yield the sentences that say for what the figures hold, and how they were found."""
    first = estimate.rows[0]
    conditions = {
        "device": first["device"],
        "input_tokens": f"{counted(first['input_tokens'], 'token')} in",
        "max_new_tokens": f"{counted(first['max_new_tokens'], 'token')} out",
        "batch": f"batch {first['batch']}",
    }
    shared = [words for key, words in conditions.items() if key not in _swept_keys(estimate.plan)]
    shared.append(f"{memory_text(estimate.available_bytes)} of memory available")
    yield f"{', '.join(shared)}."
    yield "The peak includes mapped files, which need not fit."
    if not any(row["ttft_ms"] for row in estimate.rows):
        return
    depths = estimate.depths
    if depths:
        yield (
            f"Speeds were timed with random weights at {depths.shallow} and {depths.deep} layers, and "
            f"extended to {depths.whole}."
        )
    else:
        yield "Speeds were timed on the whole model, with random weights."
    if any(row["ttft_ms_low"] for row in estimate.rows):
        yield "A range covers the noise and the method's own error."


def conclusion(estimate: Estimate) -> list[str]:
    """Say which formats fit, how fast they are, and what their exports will need."""
    rows_by_format: dict[str, list[Values]] = {}
    for row in estimate.rows:
        rows_by_format.setdefault(row["weights"], []).append(row)
    sentences = [_verdict(weights, rows) for weights, rows in rows_by_format.items()]
    sentences += _doubts(estimate)

    first_rows = [rows[0] for rows in rows_by_format.values()]
    fitting = [rows[0] for rows in rows_by_format.values() if any(row["fits"] for row in rows)]
    if first_rows[0]["download_mb"] >= 1:
        sentences.append(f"The download is {_size(first_rows[0]['download_mb'])}.")
    for row in fitting or first_rows:
        sentences += _export_needs(row, estimate.available_bytes)
    return sentences


def _verdict(weights: str, rows: Sequence[Values]) -> str:
    fitting = [row for row in rows if row["fits"]]
    if not fitting:
        least_mb = min(row["least_memory_mb"] for row in rows)
        longest_context = max(row["max_context"] or 0 for row in rows)
        if longest_context:
            return f"{weights} does not fit as asked, but would with up to {longest_context:,} tokens."
        return f"{weights} does not fit, and needs about {_size(least_mb)}."

    sentence = f"{weights} fits"
    if len(fitting) < len(rows):
        sentence += f" in {len(fitting)} of its {len(rows)} rows"
    needed_mb = max(row["least_memory_mb"] for row in fitting)
    sentence += f", in {'up to' if len(fitting) > 1 else 'about'} {_size(needed_mb)}"
    speeds = []
    if decode_speeds := _known(fitting, "decode_tok_s"):
        speeds.append(metric_of("decode_tok_s").show_range(decode_speeds))
    if waits := _known(fitting, "ttft_ms"):
        speeds.append(f"{metric_of('ttft_ms').show_range(waits)} to the first token")
    if speeds:
        sentence += f", at an estimated {listed(speeds, separator=' and ')}"
    return f"{sentence}."


def _doubts(estimate: Estimate) -> Iterator[str]:
    """Name the warnings about the figures, so that the conclusion can be quoted by itself."""
    codes = []
    for finding in estimate.findings:
        if finding.severity != "info" and not finding.is_of(DOES_NOT_FIT):
            codes.append(finding.code)
    if codes:
        yield f"Read that with these findings: {', '.join(dict.fromkeys(codes))}."


def _known(rows: Sequence[Values], key: str) -> list[float]:
    return [row[key] for row in rows if row[key] is not None]


def _export_needs(row: Values, available_bytes: int) -> Iterator[str]:
    least_mb = row["export_least_memory_mb"]
    yield (
        f"The export to {row['weights']} will need about {_size(row['export_peak_rss_mb'])} of memory "
        f"({_size(least_mb)} without the files that it maps) and {_size(row['export_disk_mb'])} of disk."
    )
    if row["max_context"] != 0 and least_mb * 2**20 > available_bytes:
        yield "That is more memory than is available, so export it on another machine."


def _size(size_mb: float) -> str:
    return memory_text(size_mb * 2**20)
