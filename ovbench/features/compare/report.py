"""Show the outcome of `compare` on the terminal, in Markdown and as JSON.

Each pair of cases has "pooled" comparisons, one for each main metric over all prompts, and comparisons of
single prompts. The `pairs` of a comparison are the rows (a, b) that it rests on, whereas `compared.pairs` are
the pairs of cases. A comparison without a `half_width` has no confidence interval.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovbench.analysis.comparison import Comparison
from ovbench.analysis.differences import differences_in_words
from ovbench.analysis.noise import set_aside_in_words
from ovbench.analysis.row_names import in_mode
from ovbench.analysis.rows import SpeedRow, varies
from ovbench.cli.console import print_text
from ovbench.cli.show import show_advice, show_findings, show_gate, show_paragraph, show_table
from ovbench.features.compare.analysis import Compared
from ovbench.features.compare.pairs import ComparedPair
from ovbench.features.profile.command import Advice, advice_on, setup_of
from ovbench.report.markdown import escape, markdown_findings, markdown_table
from ovbench.report.tables import Table, short_heading
from ovbench.schema.text import counted, listed

# An interval whose ends are this many times apart is only called very wide.
_VERY_WIDE_FACTOR = 20
_OUTPUT_CHANGE_WORDS = {True: "changed", False: "identical", None: "not compared"}


def show_comparison(compared: Compared, folder: Path | None) -> None:
    """Print the whole outcome. `folder` is the result folder, or None where two results were compared."""
    for pair in compared.pairs:
        print_text(f"\n{_heading(pair)}", style="bold")
        if pair.comparisons:
            show_table(_pooled_table(pair), stack_headings=False)
        if table := _prompt_table(pair):
            show_table(table, stack_headings=False)
        show_paragraph("\n" + "\n".join(notes(pair)))
        if advice := _advice_on_a_slowdown(pair):
            show_advice(*advice)
    show_paragraph(_method_paragraph(compared), style="dim")
    show_findings(compared.findings)
    if compared.gate:
        show_gate(compared.gate)
    if folder:
        print_text(f"\nResults: {folder}\nReport:  {folder / 'report.html'}")


def comparison_markdown(compared: Compared) -> str:
    """Return the outcome as Markdown for a pull request, with the gate's decision first."""
    blocks = []
    if gate := compared.gate:
        blocks.append(f"**{escape(gate.heading)}**")
        blocks += [escape(sentence) for sentence in (*gate.reasons, *gate.coverage)]
    for pair in compared.pairs:
        blocks.append(f"### {escape(_heading(pair))}")
        blocks.append(markdown_table(_pooled_table(pair)))
        blocks += [escape(note) for note in notes(pair)]
        if table := _prompt_table(pair):
            blocks += ["<details><summary>By prompt</summary>", markdown_table(table), "</details>"]
    blocks.append(_method_paragraph(compared))
    blocks.append(markdown_findings(compared.findings))
    return "\n\n".join(block for block in blocks if block) + "\n"


def comparison_json(compared: Compared, folder: Path | None = None) -> dict[str, Any]:
    """Return the object that --json prints."""
    comparisons = []
    for pair in compared.pairs:
        for comparison in pair.pooled:
            comparisons.append(_comparison_json(pair, comparison, is_pooled=True))
        for comparison in pair.by_prompt:
            comparisons.append(_comparison_json(pair, comparison, is_pooled=False))
    return {
        "results": str(folder) if folder else None,
        "rows": [row.values for row in compared.rows],
        "findings": [finding.model_dump(mode="json") for finding in compared.findings],
        "comparisons": comparisons,
        "pairs": [_pair_json(pair) for pair in compared.pairs],
        "margin": compared.criteria.same_within,
        "gate": compared.gate.model_dump(mode="json") if compared.gate else None,
    }


def notes(pair: ComparedPair) -> list[str]:
    """Return the sentences under a pair's tables: what differs, and which figures were not pooled."""
    if pair.output_changed is None and not pair.comparisons:
        return ["Nothing was finished on both sides."]
    differences = differences_in_words(pair.differences) or "none that is known"
    sentences = [
        f"Differences from A to B: {differences}.",
        f"Output: {_OUTPUT_CHANGE_WORDS[pair.output_changed]}.",
    ]
    if unpooled := _unpooled_figures(pair):
        sentences.append(f"Not pooled, for a warm cache or answers of unlike length: {listed(unpooled, 2)}.")
    return sentences


def _unpooled_figures(pair: ComparedPair) -> list[str]:
    """Name each figure of a single prompt that is not part of the pooled comparison of its metric."""
    pooled_figures = set()
    for comparison in pair.pooled:
        for _, b_row in comparison.pairs:
            pooled_figures.add((comparison.metric.key, b_row))
    names = []
    for comparison in pair.by_prompt:
        key = comparison.metric.key
        row = _first_b_row(comparison)
        if (key, row) not in pooled_figures:
            names.append(f"{short_heading(key)} of {row['workload']}{in_mode(row['mode'])}")
    return names


def _first_b_row(comparison: Comparison) -> SpeedRow:
    """Return B's first row, which is its only one in the comparison of a single prompt."""
    _, b_row = comparison.pairs[0]
    return b_row


def _advice_on_a_slowdown(pair: ComparedPair) -> Advice | None:
    """Return the `profile` command for the prompt on which B lost most, if B is slower."""
    slower = [comparison for comparison in pair.comparisons if comparison.verdict == "slower"]
    if not slower:
        return None
    slower_keys = {comparison.metric.key for comparison in slower}
    of_prompts = [comparison for comparison in pair.by_prompt if comparison.metric.key in slower_keys]
    worst = min(of_prompts, key=lambda comparison: comparison.speed_up)
    a, b = worst.pairs[0]
    return advice_on(setup_of(a), setup_of(b))


def _pair_json(pair: ComparedPair) -> dict[str, Any]:
    advice = _advice_on_a_slowdown(pair)
    return {
        "a": pair.match.a.name,
        "b": pair.match.b.name,
        "differences": pair.differences,
        "output_changed": pair.output_changed,
        "profile_command": advice.command if advice else None,
    }


def _comparison_json(pair: ComparedPair, comparison: Comparison, *, is_pooled: bool) -> dict[str, Any]:
    prompt_keys = ("prompt_id", "workload", "mode")
    if is_pooled:
        prompt = dict.fromkeys(prompt_keys, None)
    else:
        row = _first_b_row(comparison)
        prompt = {key: row[key] for key in prompt_keys}
    a_rounds, b_rounds = comparison.rounds
    return {
        "a": pair.match.a.name,
        "b": pair.match.b.name,
        "a_rows": [a.id for a, _ in comparison.pairs],
        "b_rows": [b.id for _, b in comparison.pairs],
        "metric": comparison.metric.key,
        **prompt,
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


def _method_paragraph(compared: Compared) -> str:
    """Explain how the figures were measured and how to read them. Return "" if none has an interval."""
    pooled = [comparison for pair in compared.pairs for comparison in pair.pooled]
    with_intervals = [comparison for comparison in pooled if comparison.half_width is not None]
    if not with_intervals:
        return ""
    a_rounds, b_rounds = with_intervals[0].rounds
    if with_intervals[0].paired:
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
    if _prompts_were_spread_over_rounds(compared, a_rounds):
        sentences.append("Each prompt was in only some rounds. With --rounds, each is in all.")
    return " ".join(sentence for sentence in sentences if sentence)


def _prompts_were_spread_over_rounds(compared: Compared, round_count: int) -> bool:
    """Tell whether the rounds were cut short, so that each ran only some of several prompts."""
    by_prompt = [comparison for pair in compared.pairs for comparison in pair.by_prompt]
    if all(max(comparison.rounds) >= round_count for comparison in by_prompt):
        return False
    return varies(compared.rows, "prompt_id") and compared.rows[0].record.schedule.ends_when_decided


def _pooled_table(pair: ComparedPair) -> Table:
    return _table(pair.pooled, with_prompts=False)


def _prompt_table(pair: ComparedPair) -> Table | None:
    """Return the table of single prompts, or None if it would only repeat the pooled table."""
    if len(pair.by_prompt) <= len(pair.pooled):
        return None
    return _table(pair.by_prompt, with_prompts=True)


def _table(comparisons: Sequence[Comparison], *, with_prompts: bool) -> Table:
    """Make a table with a line for each comparison. They must all have the same confidence."""
    # A's and B's own figures are shown only for single prompts, since a mean over prompts of different
    # lengths is no time that anyone waited.
    with_figures = all(len(comparison.pairs) == 1 for comparison in comparisons)
    lines = []
    for comparison in comparisons:
        metric = comparison.metric
        line = []
        if with_prompts:
            row = _first_b_row(comparison)
            line += [row["workload"], row["mode"] or "-"]
        line.append(short_heading(metric.key))
        if with_figures:
            line += [metric.show(comparison.a), metric.show(comparison.b)]
        line += [f"{comparison.speed_up:.3f}x", _interval_cell(comparison), comparison.verdict]
        lines.append(line)

    text_headings = ["prompt", "mode", "metric"] if with_prompts else ["all prompts"]
    interval_heading = f"{comparisons[0].confidence_in_words} interval" if comparisons else "interval"
    number_headings = ["speed-up", interval_heading]
    if with_figures:
        number_headings = ["A", "B", *number_headings]
    headings = [*text_headings, *number_headings, "verdict"]
    is_numeric = [heading in number_headings for heading in headings]
    return Table(headings, is_numeric, lines)


def _interval_cell(comparison: Comparison) -> str:
    low = comparison.speed_up_low
    high = comparison.speed_up_high
    if low is None or high is None:
        return "-"
    if high < _VERY_WIDE_FACTOR * low:
        return f"{low:.3f} to {high:.3f}"
    return "very wide"
