"""Findings on how far the two sides of `compare` can be compared.

A `Match` is a case of side A with its partner in side B. Its `row_pairs` hold the rows (a, b) that did the
same work, and a `ComparedPair` is a match with its comparisons. `CODE.about(rows, message, remedy)` makes a
finding about those rows. A headline is one of the main metrics, such as TTFT or decode speed.
"""

from collections.abc import Iterable, Iterator, Sequence

from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.comparison import Pair, ran_side_by_side
from ovbench.analysis.differences import MACHINE_FACTS, Differences
from ovbench.analysis.matching import Match
from ovbench.analysis.row_names import rows_in_words
from ovbench.analysis.rows import SpeedRow
from ovbench.features.compare.pairs import ComparedPair, is_cut_by_another_limit
from ovbench.pipelines.text.findings import first_difference
from ovbench.schema.finding import Code, Finding
from ovbench.schema.text import counted

_FEWEST_ROUNDS_FOR_AN_INTERVAL = 2

TOO_FEW_ROUNDS = Code(
    "too-few-rounds",
    severity="warning",
    symptom="figures",
    cause="A side of `compare` has fewer than two complete rounds. Speed varies from one process to the "
    "next, so a single process cannot show a difference.",
    cure="Measure with `--rounds 5` or more.",
)
UNPAIRED_COMPARISON = Code(
    "unpaired-comparison",
    severity="info",
    symptom="figures",
    cause="The two sides of `compare` were measured at different times, so any change in the machine's speed "
    "between them is part of the ratio.",
    cure="If the difference is small, give `compare` the two models, so that it runs them in turns.",
)
NOT_COMPARABLE = Code(
    "not-comparable",
    severity="warning",
    symptom="figures",
    cause="The two sides of `compare` ran on different machines, with caches in different states or on "
    "different work, or one side lacks a case that the other has.",
    cure="Measure both sides in one `compare` command.",
)
OUTPUT_CHANGED = Code(
    "output-changed",
    severity="info",
    symptom="figures",
    cause="The two sides of `compare` generated different text.",
    cure="Read both texts before you choose the faster side.",
)
THOUGHT_CHANGED = Code(
    "thought-changed",
    severity="info",
    symptom="figures",
    cause="The two sides of `compare` thought for different lengths, so their answers start at other times "
    "than their speeds suggest. The gate does not judge that.",
    cure="Weigh the wait against the answers, which the report shows.",
)


def pair_findings(pairs: Sequence[ComparedPair]) -> Iterator[Finding]:
    """Yield the findings about each pair of cases, and then those about the rounds of all."""
    for pair in pairs:
        match = pair.match
        yield from _machine_findings(match, pair.differences)
        yield from _server_timing_findings(match)
        yield from _unlike_request_findings(match)
        yield from _unpaired_row_findings(match)
        yield from _changed_thought_findings(match)
        if changed_outputs := pair.changed_outputs:
            yield _changed_output_finding(match, changed_outputs)
    # One finding covers all pairs, since in a sweep the same holds for each of them.
    pairs_with_figures = [pair for pair in pairs if pair.comparisons]
    yield from _too_few_rounds_findings(pairs_with_figures)
    yield from _unpaired_rounds_findings(pairs_with_figures)


def _machine_findings(match: Match, differences: Differences) -> Iterator[Finding]:
    """Warn if the sides ran on different machines, or if an imported file leaves that open."""
    sides = _name_sides([match])
    rows = _rows_of([match])
    are_of_two_results = match.a.first.record is not match.b.first.record
    if MACHINE_FACTS & differences.keys():
        yield NOT_COMPARABLE.about(
            rows,
            f"{sides} ran on different machines, which the ratio includes.",
            "Use one machine, unless that is the question.",
        )
    elif match.imported and are_of_two_results:
        yield NOT_COMPARABLE.about(
            rows,
            f"{sides} were matched by their numbers of tokens alone: the other tool's file does not say "
            "which prompts ran, or on which machine.",
            "Check that the machine and the model were the same.",
        )


def _server_timing_findings(match: Match) -> Iterator[Finding]:
    """Warn if only one side is timed by the client of a server, or if a main figure is an estimate."""
    sides = _name_sides([match])
    if rows := _rows_with_other_clock(match):
        yield NOT_COMPARABLE.about(
            rows,
            f"{sides} differ in clock: a server is timed by its client, so its TTFT includes HTTP and "
            "tokenizing.",
            "Allow a few milliseconds for that in TTFT. Decode speed is hardly touched.",
        )
    estimated_rows = [row for row in _flatten(match.row_pairs) if _has_estimated_headline(row)]
    if estimated_rows:
        yield NOT_COMPARABLE.about(
            estimated_rows,
            f"{sides} are compared by an estimate on {rows_in_words(estimated_rows)}: "
            "a server's chunks were not single tokens.",
            "Do not trust a close call. Longer outputs make the estimate better.",
        )


def _rows_with_other_clock(match: Match) -> list[SpeedRow]:
    """Return the rows of B where one side was timed in the runtime, and the other by a server's client."""
    return [b for a, b in match.row_pairs if {a["clock"], b["clock"]} == {"runtime", "client"}]


def _has_estimated_headline(row: SpeedRow) -> bool:
    """Tell whether one of the main metrics, by which cases are compared, is only an estimate in this row."""
    return any(key in row["estimates"] for key in headlines(row.model_kind))


def _unlike_request_findings(match: Match) -> Iterator[Finding]:
    """Warn where the two sides ran the same work, but differed in cache state, streaming or a length."""
    words_by_key = {"cache": "cache state", "streamed": "streaming", "input_tokens": "input length"}
    if _rows_with_other_clock(match):
        # The finding about the clock already covers a difference in streaming.
        del words_by_key["streamed"]
    for key, words in words_by_key.items():
        rows = [b for a, b in match.row_pairs if _are_known_to_differ(_state(a, key), _state(b, key))]
        if rows:
            message = f"{_name_sides([match])} differ in {words} on {rows_in_words(rows)}."
            yield NOT_COMPARABLE.about(rows, message, "Read the figures there with that in mind.")
    if rows := [b for a, b in match.row_pairs if is_cut_by_another_limit(a, b)]:
        message = f"{_name_sides([match])} differ in the limit on tokens on {rows_in_words(rows)}."
        yield NOT_COMPARABLE.about(rows, message, "Give both the same --max-new-tokens.")


def _state(row: SpeedRow, key: str) -> object:
    """Return a row's value, except that a cached context is not the same state as a cached prompt."""
    if key == "cache" and row["cached_depth"]:
        return "context"
    return row[key]


def _are_known_to_differ(a_value: object, b_value: object) -> bool:
    return a_value is not None and b_value is not None and a_value != b_value


def _unpaired_row_findings(match: Match) -> Iterator[Finding]:
    """Warn about the rows that have figures, but no row with the same work on the other side."""
    paired_ids = {id(row) for row in _flatten(match.row_pairs)}
    unpaired_rows = [row for row in _rows_of([match]) if id(row) not in paired_ids and row.readings]
    if unpaired_rows:
        lack = "have no like figures for" if match.imported else "do not both have figures for"
        message = f"{_name_sides([match])} {lack} {rows_in_words(unpaired_rows)}, which is left out."
        yield NOT_COMPARABLE.about(unpaired_rows, message, "Run both alike.")


def _changed_thought_findings(match: Match) -> Iterator[Finding]:
    """Give the waits for the answer where the sides thought for different lengths, for the widest gap."""
    answered = [(a, b) for a, b in match.row_pairs if a["first_answer_ms"] and b["first_answer_ms"]]
    changed = [(a, b) for a, b in answered if a["thinking_tokens"] != b["thinking_tokens"]]
    if not changed:
        return
    a, b = max(changed, key=_gap_between_answers_ms)
    message = (
        f"For {rows_in_words([b])}, {match.b.name} starts its answer after {_wait_in_words(b)}, "
        f"and {match.a.name} after {_wait_in_words(a)}."
    )
    yield THOUGHT_CHANGED.about(_flatten(changed), message)


def _gap_between_answers_ms(pair: Pair) -> float:
    a, b = pair
    return abs(float(a["first_answer_ms"] - b["first_answer_ms"]))


def _wait_in_words(row: SpeedRow) -> str:
    wait = metric_of("first_answer_ms").show(row["first_answer_ms"])
    return f"{wait} ms and {counted(row['thinking_tokens'], 'token')} of thought"


def _changed_output_finding(match: Match, changed_pairs: Sequence[Pair]) -> Finding:
    """Say for which prompts the outputs differ. For generated text, also show the first difference."""
    rows = _flatten(changed_pairs)
    prompts = rows_in_words([b for _, b in changed_pairs])
    first_a, _ = changed_pairs[0]
    # Only a model that generates text has samples.
    if not first_a.samples:
        message = f"{match.b.name} gave other output than {match.a.name} for {prompts}."
        return OUTPUT_CHANGED.about(rows, message, "The report shows both.")
    where_they_differ, evidence = first_difference(changed_pairs[0])
    return OUTPUT_CHANGED.about(
        rows,
        f"{match.b.name} wrote other text than {match.a.name} for {prompts}. {where_they_differ}",
        "Other weights or kernels do that. ovbench doctor B --reference A checks whether it is damage.",
        **evidence,
    )


def _too_few_rounds_findings(pairs: Sequence[ComparedPair]) -> Iterator[Finding]:
    matches = [pair.match for pair in pairs if _fewest_rounds(pair) < _FEWEST_ROUNDS_FOR_AN_INTERVAL]
    if not matches:
        return
    fewest = min(_fewest_rounds(pair) for pair in pairs)
    rounds = counted(fewest, "complete round")
    message = f"{_name_sides(matches)} share {rounds}. One process cannot show a difference."
    remedy = f"{TOO_FEW_ROUNDS.remedy} Or give ovbench compare two models and a larger --budget."
    if any(match.imported for match in matches):
        remedy += "\nReports of several llm_bench runs, joined into one file, count as a round each."
    yield TOO_FEW_ROUNDS.about(_rows_of(matches), message, remedy, rounds=fewest)


def _unpaired_rounds_findings(pairs: Sequence[ComparedPair]) -> Iterator[Finding]:
    """Note the pairs that have enough rounds for an interval, but were not measured in turns."""
    with_intervals = [pair.match for pair in pairs if _fewest_rounds(pair) >= _FEWEST_ROUNDS_FOR_AN_INTERVAL]
    matches = [match for match in with_intervals if not ran_side_by_side(match.a.first, match.b.first)]
    if matches:
        message = f"{_name_sides(matches)} did not run side by side, so the machine's drift is in the ratio."
        yield UNPAIRED_COMPARISON.about(_rows_of(matches), message)


def _fewest_rounds(pair: ComparedPair) -> int:
    """Return the smallest number of rounds that a side has in the comparisons over all prompts.

    If one of those has no confidence interval, the comparisons of single prompts count too.
    """
    has_intervals = all(comparison.half_width is not None for comparison in pair.pooled)
    comparisons = pair.pooled if has_intervals else pair.comparisons
    return min(min(comparison.rounds) for comparison in comparisons)


def _name_sides(matches: Sequence[Match]) -> str:
    """Name the first match, and count the others: "int8 and int4, like 2 more pairs,"."""
    first = matches[0]
    names = f"{first.a.name} and {first.b.name}"
    if len(matches) == 1:
        return names
    return f"{names}, like {counted(len(matches) - 1, 'more pair')},"


def _rows_of(matches: Sequence[Match]) -> list[SpeedRow]:
    """Return the rows of both sides, each once, though a baseline may be in several matches."""
    rows_by_id = {}
    for match in matches:
        for row in (*match.a.rows, *match.b.rows):
            rows_by_id[id(row)] = row
    return list(rows_by_id.values())


def _flatten(row_pairs: Iterable[Pair]) -> list[SpeedRow]:
    return [row for pair in row_pairs for row in pair]
