"""A comparison on the terminal, in Markdown and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovbench.analysis.metrics import metric_of
from ovbench.cli.console import print_text
from ovbench.cli.show import show_findings, show_paragraph, show_table
from ovbench.features.compare.analysis import Compared, ComparedPair
from ovbench.features.compare.gate import Comparison
from ovbench.report.markdown import escape, markdown_findings, markdown_table
from ovbench.report.tables import Table
from ovbench.schema.text import counted, listed

_SHORT_NAMES = {"decode_tok_s": "decode tok/s", "ttft_ms": "TTFT ms", "latency_ms": "latency ms"}


def show_comparison(compared: Compared, folder: Path | None) -> None:
    for outcome in compared.outcomes:
        print_text(f"\n{_heading(outcome)}", style="bold")
        if outcome.comparisons:
            for table in filter(None, (_pooled_table(outcome), _detail_table(outcome))):
                show_table(table, stack_headings=False)
        show_paragraph("\n".join(["", *notes(outcome)]))
    show_paragraph(_method(compared), style="dim")
    show_findings(compared.findings)
    if line := _gate_line(compared):
        show_paragraph(f"\n{line}", style="bold")
    if folder:
        print_text(f"\nResults: {folder}\nReport:  {folder / 'report.html'}")


def comparison_markdown(compared: Compared) -> str:
    blocks = [f"**{escape(line)}**" for line in [_gate_line(compared)] if line]
    for outcome in compared.outcomes:
        blocks += [
            f"### {escape(_heading(outcome))}",
            markdown_table(_pooled_table(outcome)),
            *map(escape, notes(outcome)),
        ]
        if details := _detail_table(outcome):
            blocks += ["<details><summary>By prompt</summary>", markdown_table(details), "</details>"]
    return (
        "\n\n".join(filter(None, [*blocks, _method(compared), markdown_findings(compared.findings)])) + "\n"
    )


def comparison_json(compared: Compared, folder: Path | None = None) -> dict[str, Any]:
    return {
        "results": folder and str(folder),
        "rows": [row.values for row in compared.rows],
        "findings": [finding.model_dump(mode="json") for finding in compared.findings],
        "comparisons": [
            one.model_dump(mode="json") for outcome in compared.outcomes for one in outcome.comparisons
        ],
        "pairs": [
            {"a": each.a, "b": each.b, "differences": each.differences, "output_changed": each.output_changed}
            for each in compared.outcomes
        ],
        "margin": compared.criteria.margin,
        "gate": compared.gate and compared.gate.model_dump(),
    }


def notes(outcome: ComparedPair) -> list[str]:
    if outcome.output_changed is None and not outcome.comparisons:
        return ["Nothing was finished on both sides."]
    changes = "; ".join(f"{what}: {a} to {b}" for what, (a, b) in outcome.differences.items())
    output = {True: "changed", False: "identical", None: "not compared"}[outcome.output_changed]
    pooled = {(one.metric, key) for one in outcome.comparisons if one.prompt_id is None for key in one.b_rows}
    apart = dict.fromkeys(
        f"{_SHORT_NAMES[one.metric]} of {one.workload} in {one.mode} mode"
        for one in outcome.comparisons
        if (one.metric, one.b_rows[0]) not in pooled
    )
    lines = [f"Differences from A to B: {changes or 'none that is known'}.", f"Output: {output}."]
    if apart:
        lines.append(f"Not pooled, for a warm cache or answers of unlike length: {listed(apart, 2)}.")
    return lines


def _heading(outcome: ComparedPair) -> str:
    return f"B = {outcome.b}  against  A = {outcome.a}"


def _pooled_table(outcome: ComparedPair) -> Table:
    return _table([one for one in outcome.comparisons if one.prompt_id is None], with_prompts=False)


def _detail_table(outcome: ComparedPair) -> Table | None:
    details = [one for one in outcome.comparisons if one.prompt_id is not None]
    return _table(details, with_prompts=True) if 2 * len(details) > len(outcome.comparisons) else None


def _method(compared: Compared) -> str:
    with_interval = (one for outcome in compared.outcomes for one in outcome.comparisons if one.low)
    if not (first := next(with_interval, None)):
        return ""
    rounds = (
        counted(first.a_rounds, "paired round")
        if first.paired
        else f"{first.a_rounds} and {counted(first.b_rounds, 'round')}"
    )
    return (
        f"From {rounds} of fresh processes. The verdict is on B; same means surely within "
        f"{100 * compared.criteria.margin:g}%. Pooled intervals are {100 * first.confidence:.4g}%; "
        "those of single prompts are widened for their number."
    )


def _gate_line(compared: Compared) -> str | None:
    if not (gate := compared.gate):
        return None
    limit = f"{100 * gate.fail_slower:g}%"
    if not gate.passed:
        return f"Gate FAILED, at a limit of {limit}. {' '.join(gate.reasons)}"
    if gate.decided:
        return f"Gate passed: not more than {limit} slower."
    return f"Gate passed, but undecided: the data can neither show nor rule out a slowdown of {limit}."


def _table(comparisons: Sequence[Comparison], *, with_prompts: bool) -> Table:
    leading = ["prompt", "mode", "metric"] if with_prompts else ["all prompts"]
    # A mean over prompts of unlike length is no time that anyone waited.
    with_figures = all(len(one.b_rows) == 1 for one in comparisons)
    figures = [*["A", "B"] * with_figures, "B/A", "interval"]
    cells = [
        [
            *([str(one.workload), one.mode or "-"] if with_prompts else []),
            _SHORT_NAMES[one.metric],
            *(metric_of(one.metric).show(value) for value in (one.a_value, one.b_value) if with_figures),
            f"{one.ratio:.3f}",
            _interval(one),
            one.verdict,
        ]
        for one in comparisons
    ]
    return Table(
        [*leading, *figures, "verdict"],
        [*[False] * len(leading), *[True] * len(figures), False],
        cells,
    )


def _interval(one: Comparison) -> str:
    if one.low is None or one.high is None:
        return "-"
    return f"{one.low:.3f} to {one.high:.3f}" if one.high < 20 * one.low else "very wide"
