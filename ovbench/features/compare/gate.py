"""Put the comparisons of `compare` before the gate, which decides whether B passes --fail-slower.

The gate (`analysis/gate.py`) collects what it is told. `check_...` judges something, `fail_missing` fails it
for a figure that is lacking, and `skip` notes what cannot be judged. A headline is one of the main metrics by
which cases are compared, such as decode speed.
"""

from collections import defaultdict
from collections.abc import Sequence

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import MARGIN, Comparison
from ovbench.analysis.gate import Decision, Evidence, Gate, GateOptions, OutputState
from ovbench.analysis.matching import Match
from ovbench.analysis.row_names import in_mode, rows_in_words
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.same_work import in_fair_modes
from ovbench.features.compare.pairs import ComparedPair
from ovbench.schema.finding import Finding
from ovbench.schema.plan import Share


class Criteria(GateOptions):
    """The options of `compare` that say how to judge, as against what to measure."""

    baseline: str | None = None
    """The case within one result that the others are compared with."""
    margin: Share = MARGIN

    @property
    def same_within(self) -> float:
        """The margin in effect: a difference that is surely smaller gets the verdict `same`.

        Unless the user set it, it is no wider than the gate's limit, so that `same` cannot fail the gate.
        """
        if self.fail_slower and "margin" not in self.model_fields_set:
            return min(self.margin, self.fail_slower)
        return self.margin


def judge(
    gate: Gate,
    pairs: Sequence[ComparedPair],
    findings: Sequence[Finding],
    only_in_a: Sequence[SpeedRow],
    only_in_b: Sequence[SpeedRow],
) -> Decision:
    """Tell the gate about the failures, outputs and speeds of all pairs of cases, and return its decision.

    `only_in_a` and `only_in_b` are the rows of the cases that have no partner on the other side.
    """
    gate.check_findings(findings)
    for row in only_in_a:
        gate.fail_missing(f"figure of {row['case']}", "B lacks this case, which A has")
    for row in only_in_b:
        gate.skip(row["case"], "A has no such case")
    for pair in pairs:
        b_name = pair.match.b.name if len(pairs) > 1 else "B"
        for a, b in pair.match.row_pairs:
            gate.check_output(f'{b_name} for "{b["workload"]}"', [OutputState.of(a)], OutputState.of(b))
        _check_missing_figures(gate, pair.match, b_name)
        _check_speeds(gate, pair, b_name)
    return gate.decide()


def _check_missing_figures(gate: Gate, match: Match, b_name: str) -> None:
    """Fail the gate for each workload that only A has finished, and for each headline that only A has."""

    def work_key(a_row: SpeedRow) -> str:
        # A row's id includes its mode (fixed or eos). Another tool has only one mode, which stands for both.
        return str(a_row["workload"]) if match.imported else a_row.id

    b_rows_by_work: dict[str, list[SpeedRow]] = defaultdict(list)
    for a, b in match.row_pairs:
        b_rows_by_work[work_key(a)].append(b)
    measured_a_rows = [row for row in match.a.rows if row.readings]

    unpaired_rows = [row for row in measured_a_rows if not b_rows_by_work[work_key(row)]]
    if unpaired_rows:
        prompts = rows_in_words(unpaired_rows, _mode_or_kind)
        gate.fail_missing(f"figure of {b_name} for {prompts}", "it lacks or could not run what A ran")

    for key, headline in headlines(match.a.first.model_kind).items():
        rows_without_figure = []
        for a in measured_a_rows:
            b_rows = b_rows_by_work[work_key(a)]
            if a[key] and b_rows and not any(b[key] for b in b_rows):
                rows_without_figure.append(b_rows[0])
        if rows_without_figure:
            prompts = rows_in_words(rows_without_figure, _remark_on_missing_figure)
            gate.fail_missing(f"{headline.word} of {b_name} for {prompts}", "A has one")


def _mode_or_kind(row: SpeedRow) -> str:
    """Return the row's mode (fixed or eos), or the kind of its model where there are no modes."""
    return str(row["mode"] or row.model_kind)


def _remark_on_missing_figure(row: SpeedRow) -> str:
    return "it gave one token" if row["output_tokens"] == 1 else _mode_or_kind(row)


def _check_speeds(gate: Gate, pair: ComparedPair, b_name: str) -> None:
    """Have the gate judge each headline, over all prompts and then for each single prompt."""
    match = pair.match
    pooled_by_key = {comparison.metric.key: comparison for comparison in pair.pooled}
    names = {"a": match.a.name, "b": match.b.name}
    for key, headline in headlines(match.a.first.model_kind).items():
        series = f"{headline.word} of {b_name}"
        if key not in pooled_by_key:
            gate.skip(series, "the two sides do not both have this figure")
            continue
        pooled = pooled_by_key[key]
        evidence = [Evidence("over all prompts", pooled, needs_proof=False, details=names)]
        evidence += [_prompt_evidence(comparison, names) for comparison in gated_prompts(pair, key)]
        gate.check_speed(series, evidence, pooled)


def gated_prompts(pair: ComparedPair, key: str) -> list[Comparison]:
    """Return the comparisons of single prompts by which the headline `key` can fail the gate."""
    by_prompt = [comparison for comparison in pair.by_prompt if comparison.metric.key == key]
    if headlines(pair.match.a.first.model_kind)[key].waits_for_the_prompt:
        return by_prompt
    # Unlike the wait for the first token, the speed after it depends on how long the answer is.
    equally_long_pairs = in_fair_modes(pair.match.row_pairs)
    return [comparison for comparison in by_prompt if comparison.pairs[0] in equally_long_pairs]


def _prompt_evidence(comparison: Comparison, names: dict[str, str]) -> Evidence:
    """Wrap the comparison of one prompt. It fails the gate only if its interval shows a slowdown."""
    _, b_row = comparison.pairs[0]
    workload = b_row["workload"]
    mode = b_row["mode"]
    details = names | {"workload": workload, "mode": mode}
    return Evidence(f'for "{workload}"{in_mode(mode)}', comparison, needs_proof=True, details=details)
