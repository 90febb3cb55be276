"""Quality as tables, the same on the terminal, in Markdown and on the page."""

from collections.abc import Callable, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.quality import QualityRow
from ovbench.report.summary import Table
from ovbench.schema.quality import BUILT_IN_TEXT
from ovbench.schema.text import counted

_Column = tuple[str, Callable[[QualityRow], str]]


def quality_tables(analysed: Analysed) -> list[Table]:
    rows = analysed.quality
    size = _figure("size MiB", "size_mb", ",.0f")
    on_text = [
        size,
        _figure("perplexity", "perplexity", ",.2f"),
        _figure("bits /byte", "bits_per_byte", ".3f"),
        ("scored by", lambda row: row["scoring_path"] or "-"),
    ]
    against_reference = [
        _figure("perplexity change", "perplexity_change", "+z.1%"),
        _figure("mean KL", "kl_mean", ".4f"),
        _figure("p99 KL", "kl_p99", ".3f"),
        _figure("top-1 agrees", "top1_agreement", ".1%"),
        ("greedy outputs", _greedy),
    ]
    tables = (
        [_table(rows, on_text)] if rows and (_known(rows, "perplexity") or not _known(rows, "tasks")) else []
    )
    if _known(rows, "reference"):
        tables.append(_table([row for row in rows if row["reference"]], against_reference))
    return tables + ([_task_table(rows)] if _known(rows, "tasks") else [])


def quality_legend(analysed: Analysed) -> str:
    rows = analysed.quality
    texts = {row["text_id"]: row for row in rows if row["text_id"]}.values()
    references = {row["reference"]: row for row in rows if row["reference_perplexity"]}.values()
    parts = [
        "± in quality tables: one standard error." if rows else "",
        *(
            f"Perplexity: of {row['text_name']}, {counted(row['scored_tokens'], 'token')}, in windows of "
            f"{row['window']:,} with a stride of {row['stride']:,}."
            for row in texts
        ),
        "That text is small: it suits comparisons between variants, not with published figures."
        if any(row["text_name"] == BUILT_IN_TEXT for row in texts)
        else "",
        *(
            f"Reference: {row['reference']} in float32 arithmetic, with perplexity "
            f"{row['reference_perplexity']:,.2f}."
            for row in references
        ),
        "KL is in nats, from plain inference with SDPA on the same device and settings."
        if _known(rows, "divergence_path")
        else "",
        "Greedy outputs: how many continuations of passages equal the reference's, and the median token at "
        "which they part."
        if _known(rows, "greedy_outputs")
        else "",
    ]
    return " ".join(filter(None, parts))


def _known(rows: Sequence[QualityRow], key: str) -> bool:
    return any(row[key] for row in rows)


def _figure(heading: str, key: str, form: str) -> _Column:
    return heading, lambda row: with_error(row[key], row.get(f"{key}_stderr"), form)


def with_error(value: float | None, error: float | None, form: str) -> str:
    if value is None:
        return "-"
    form = form if abs(value) < 1e6 else ".3g"
    return f"{value:{form}}" + ("" if error is None else f" ±{error:{form.removeprefix('+')}}")


def _greedy(row: QualityRow) -> str:
    if not (outputs := row["greedy_outputs"]):
        return "-"
    same = f"{sum(output['parts_at'] is None for output in outputs)} of {len(outputs)} same"
    return same + (f", part at {row['greedy_first_difference']}" if row["greedy_first_difference"] else "")


def _identity(rows: Sequence[QualityRow]) -> list[_Column]:
    several_hosts = len({row["host"] for row in rows}) > 1
    return [
        *([("host", lambda row: str(row["host"]))] if several_hosts else []),
        ("case", lambda row: str(row["case"])),
        ("weights", lambda row: row["weights"] or "-"),
    ]


def _table(rows: Sequence[QualityRow], figures: Sequence[_Column], words: Sequence[_Column] = ()) -> Table:
    columns = [*_identity(rows), *words, *figures]
    return Table(
        [heading for heading, _ in columns],
        [column in figures for column in columns],
        [[cell(row) for _, cell in columns] for row in rows],
    )


def _task_table(rows: Sequence[QualityRow]) -> Table:
    lines = [
        row
        | {"task": task, "metric": metric, "items": own.get("items"), "value": value, "value_stderr": error}
        for task in dict.fromkeys(task for row in rows for task in row["tasks"])
        for row in rows
        for own in [row["tasks"].get(task, {})]
        for metric, value in own.items()
        if metric != "items" and "_stderr" not in metric
        for name, comma, kept_by in [metric.partition(",")]
        for error in [own.get(f"{name}_stderr{comma}{kept_by}")]
    ]
    words: list[_Column] = [
        ("task", lambda line: str(line["task"])),
        ("metric", lambda line: str(line["metric"])),
    ]
    figures = [
        _figure("value", "value", ".4f"),
        _figure("items", "items", ",.0f"),
        _figure("size MiB", "size_mb", ",.0f"),
    ]
    return _table(lines, figures, words)
