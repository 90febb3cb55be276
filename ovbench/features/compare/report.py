"""A comparison on the terminal, in Markdown and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.differences import differences_in_words
from ovbench.analysis.noise import set_aside_in_words
from ovbench.analysis.row_names import in_mode
from ovbench.analysis.rows import varies
from ovbench.cli.console import print_text
from ovbench.cli.show import show_findings, show_gate, show_paragraph, show_table
from ovbench.features.compare.analysis import Compared
from ovbench.features.compare.pairs import ComparedPair
from ovbench.report.markdown import escape, markdown_findings, markdown_table
from ovbench.report.tables import Table, short_heading
from ovbench.schema.text import counted, listed

_WIDEST_SHOWN = 20


def show_comparison(compared: Compared, folder: Path | None) -> None:
    for pair in compared.pairs:
        print_text(f"\n{_heading(pair)}", style="bold")
        if pair.comparisons:
            for table in filter(None, (_pooled_table(pair), _prompt_table(pair))):
                show_table(table, stack_headings=False)
        show_paragraph("\n".join(["", *notes(pair)]))
    show_paragraph(_method(compared), style="dim")
    show_findings(compared.findings)
    if compared.gate:
        show_gate(compared.gate)
    if folder:
        print_text(f"\nResults: {folder}\nReport:  {folder / 'report.html'}")


def comparison_markdown(compared: Compared) -> str:
    blocks = []
    if gate := compared.gate:
        blocks.append(f"**{escape(gate.heading)}**")
        blocks += map(escape, [*gate.reasons, *gate.coverage])
    for pair in compared.pairs:
        blocks.append(f"### {escape(_heading(pair))}")
        blocks.append(markdown_table(_pooled_table(pair)))
        blocks += map(escape, notes(pair))
        if table := _prompt_table(pair):
            blocks += ["<details><summary>By prompt</summary>", markdown_table(table), "</details>"]
    blocks += [_method(compared), markdown_findings(compared.findings)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def comparison_json(compared: Compared, folder: Path | None = None) -> dict[str, Any]:
    comparisons = []
    for pair in compared.pairs:
        comparisons += [_comparison_json(pair, whole, is_pooled=True) for whole in pair.pooled]
        comparisons += [_comparison_json(pair, single, is_pooled=False) for single in pair.by_prompt]
    return {
        "results": folder and str(folder),
        "rows": [row.values for row in compared.rows],
        "findings": [finding.model_dump(mode="json") for finding in compared.findings],
        "comparisons": comparisons,
        "pairs": [_pair_json(pair) for pair in compared.pairs],
        "margin": compared.criteria.same_within,
        "gate": compared.gate and compared.gate.model_dump(mode="json"),
    }


def notes(pair: ComparedPair) -> list[str]:
    if pair.output_changed is None and not pair.comparisons:
        return ["Nothing was finished on both sides."]
    changes = differences_in_words(pair.differences) or "none that is known"
    output = {True: "changed", False: "identical", None: "not compared"}[pair.output_changed]
    lines = [f"Differences from A to B: {changes}.", f"Output: {output}."]
    pooled = {(whole.metric.key, b) for whole in pair.pooled for _, b in whole.pairs}
    apart = []
    for single in pair.by_prompt:
        key, row = single.metric.key, single.pairs[0][1]
        if (key, row) not in pooled:
            apart.append(f"{short_heading(key)} of {row['workload']}{in_mode(row['mode'])}")
    if apart:
        lines.append(f"Not pooled, for a warm cache or answers of unlike length: {listed(apart, 2)}.")
    return lines


def _pair_json(pair: ComparedPair) -> dict[str, Any]:
    return {
        "a": pair.match.a.name,
        "b": pair.match.b.name,
        "differences": pair.differences,
        "output_changed": pair.output_changed,
    }


def _comparison_json(pair: ComparedPair, comparison: Comparison, *, is_pooled: bool) -> dict[str, Any]:
    row = comparison.pairs[0][1]
    a_rounds, b_rounds = comparison.rounds
    return {
        "a": pair.match.a.name,
        "b": pair.match.b.name,
        "a_rows": [a.id for a, _ in comparison.pairs],
        "b_rows": [b.id for _, b in comparison.pairs],
        "metric": comparison.metric.key,
        **{key: None if is_pooled else row[key] for key in ("prompt_id", "workload", "mode")},
        "a_value": comparison.a,
        "b_value": comparison.b,
        "ratio": comparison.ratio,
        "low": comparison.low,
        "high": comparison.high,
        "speedup": comparison.speed_up,
        "speedup_low": comparison.speed_up_low,
        "speedup_high": comparison.speed_up_high,
        "confidence": comparison.confidence,
        "verdict": comparison.verdict,
        "paired": comparison.paired,
        "a_rounds": a_rounds,
        "b_rounds": b_rounds,
    }


def _heading(pair: ComparedPair) -> str:
    return f"B = {pair.match.b.name}  against  A = {pair.match.a.name}"


def _method(compared: Compared) -> str:
    wholes = [whole for pair in compared.pairs for whole in pair.pooled if whole.reach is not None]
    if not wholes:
        return ""
    a_rounds, b_rounds = wholes[0].rounds
    if wholes[0].paired:
        rounds = counted(a_rounds, "paired round")
    else:
        rounds = f"{a_rounds} and {counted(b_rounds, 'round')}"
    if all(pair.match.is_of_our_processes for pair in compared.pairs):
        rounds += " of fresh processes"
    sentences = [
        f"From {rounds}.",
        set_aside_in_words(compared.rows),
        "Speed-up: how many times as fast B is.",
        f"Same means surely within {100 * compared.criteria.same_within:g}%.",
        "Intervals are widened for their number.",
    ]
    singles = [single for pair in compared.pairs for single in pair.by_prompt]
    is_rotated = any(max(single.rounds) < a_rounds for single in singles)
    if (
        is_rotated
        and varies(compared.rows, "prompt_id")
        and compared.rows[0].record.schedule.ends_when_decided
    ):
        sentences.append("Each prompt was in only some rounds. With --rounds, each is in all.")
    return " ".join(filter(None, sentences))


def _pooled_table(pair: ComparedPair) -> Table:
    return _table(pair.pooled, with_prompts=False)


def _prompt_table(pair: ComparedPair) -> Table | None:
    return _table(pair.by_prompt, with_prompts=True) if len(pair.by_prompt) > len(pair.pooled) else None


def _table(comparisons: Sequence[Comparison], *, with_prompts: bool) -> Table:
    """All comparisons of one table have the same confidence."""
    # A mean over prompts of unlike length is no time that anyone waited.
    with_figures = all(len(comparison.pairs) == 1 for comparison in comparisons)
    cells = []
    for comparison in comparisons:
        metric, row = comparison.metric, comparison.pairs[0][1]
        line = [row["workload"], row["mode"] or "-"] if with_prompts else []
        line.append(short_heading(metric.key))
        if with_figures:
            line += [metric.show(comparison.a), metric.show(comparison.b)]
        line += [f"{comparison.speed_up:.3f}x", _interval(comparison), comparison.verdict]
        cells.append(line)
    words = ["prompt", "mode", "metric"] if with_prompts else ["all prompts"]
    figures = ["A", "B"] if with_figures else []
    figures += ["speed-up", f"{comparisons[0].confidence_in_words} interval" if comparisons else "interval"]
    numeric = [False] * len(words) + [True] * len(figures) + [False]
    return Table([*words, *figures, "verdict"], numeric, cells)


def _interval(comparison: Comparison) -> str:
    low, high = comparison.speed_up_low, comparison.speed_up_high
    if low is None or high is None:
        return "-"
    return f"{low:.3f} to {high:.3f}" if high < _WIDEST_SHOWN * low else "very wide"
