"""What `compare` shows to the gate."""

from collections import defaultdict
from collections.abc import Sequence

from ovbench.analysis.catalogue import headlines
from ovbench.analysis.comparison import MARGIN
from ovbench.analysis.gate import Decision, Evidence, Gate, GateOptions, OutputState
from ovbench.analysis.matching import Match
from ovbench.analysis.row_names import in_mode, naming
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.same_work import without_uneven_answers
from ovbench.features.compare.pairs import ComparedPair
from ovbench.schema.finding import Finding
from ovbench.schema.plan import Share


class Criteria(GateOptions):
    baseline: str | None = None
    margin: Share = MARGIN

    @property
    def same_within(self) -> float:
        """A difference that is surely smaller is `same`. By default, none that fails the gate is."""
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
    """The last two are the rows of the cases that have no partner."""
    gate.check_findings(findings)
    for row in only_in_a:
        gate.miss(f"figure of {row['case']}", "B lacks this case, which A has")
    for row in only_in_b:
        gate.pass_over(row["case"], "A has no such case")
    for pair in pairs:
        name = pair.match.b.name if len(pairs) > 1 else "B"
        for a, b in pair.match.row_pairs:
            gate.check_output(f'{name} for "{b["workload"]}"', [OutputState.of(a)], OutputState.of(b))
        _show_what_is_lacking(gate, pair.match, name)
        _show_speeds(gate, pair, name)
    return gate.decide()


def _show_what_is_lacking(gate: Gate, match: Match, name: str) -> None:
    def work(row: SpeedRow) -> str:
        # Another tool has one mode, which answers for both of ours.
        return str(row["workload"]) if match.imported else row.id

    partners: dict[str, list[SpeedRow]] = defaultdict(list)
    for a, b in match.row_pairs:
        partners[work(a)].append(b)
    measured = [row for row in match.a.rows if row.readings]
    if alone := [row for row in measured if not partners[work(row)]]:
        prompts = naming(alone, lambda row: row["mode"] or row.model_kind)
        gate.miss(f"figure of {name} for {prompts}", "it lacks or could not run what A ran")
    for key, headline in headlines(match.a.first.model_kind).items():
        blank = []
        for row in measured:
            b_rows = partners[work(row)]
            if row[key] and b_rows and not any(b[key] for b in b_rows):
                blank.append(b_rows[0])
        if blank:
            gate.miss(f"{headline.word} of {name} for {naming(blank, _why_blank)}", "A has one")


def _why_blank(row: SpeedRow) -> str:
    return "it gave one token" if row["output_tokens"] == 1 else row["mode"] or row.model_kind


def _show_speeds(gate: Gate, pair: ComparedPair, name: str) -> None:
    even = without_uneven_answers(pair.match.row_pairs)
    pooled = {comparison.metric.key: comparison for comparison in pair.pooled}
    for key, headline in headlines(pair.match.a.first.model_kind).items():
        series = f"{headline.word} of {name}"
        if key not in pooled:
            gate.pass_over(series, "the two sides do not both have this figure")
            continue
        details = {"a": pair.match.a.name, "b": pair.match.b.name}
        evidence = [Evidence("over all prompts", pooled[key], needs_proof=False, details=details)]
        for comparison in pair.by_prompt:
            rows = comparison.pairs[0]
            # The speed after the first token depends on how long the answer is.
            if comparison.metric.key != key or not (headline.waits_for_the_prompt or rows in even):
                continue
            workload, mode = rows[1]["workload"], rows[1]["mode"]
            of_prompt = details | {"workload": workload, "mode": mode}
            evidence.append(
                Evidence(f'for "{workload}"{in_mode(mode)}', comparison, needs_proof=True, details=of_prompt)
            )
        gate.check_speed(series, evidence, pooled[key])
