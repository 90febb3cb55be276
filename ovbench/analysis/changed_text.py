"""Rows that were expected to write the same text."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.about import about, naming
from ovbench.analysis.rows import Row
from ovbench.schema.finding import Finding
from ovbench.schema.text import excerpt


def guessing_changed_output(rows: Sequence[Row]) -> Iterator[Finding]:
    """Guesses are checked by the model, so greedy text ought to be what it writes without them."""

    def without_guessing(row: Row) -> tuple[str, str, str, int]:
        case = row.case.model_copy(update={"speculation": None})
        return row["host"], case.id, row.workload_id, row["turn"]

    def texts(row: Row) -> set[str]:
        return {sample.generation.outputs[0].text for sample in row.samples}

    greedy = [row for row in rows if row.workload.sampling.temperature == 0]
    plain = {without_guessing(row): row for row in greedy if not row.case.speculation}
    pairs = [(plain.get(without_guessing(row)), row) for row in greedy if row.case.speculation]
    if changed := [(a, b) for a, b in pairs if a and b["text"] not in texts(a)]:
        hit = [b for _, b in changed]
        where, evidence = first_difference(changed[0])
        yield about(
            hit,
            "guessing-changed-output",
            "warning",
            f"Guessing changed the greedy text of {naming(hit)}, so its speed is that of other text. {where}",
            "Checking several tokens at once rounds differently, which can turn a close choice. To tell that "
            "from a fault, add --set INFERENCE_PRECISION_HINT=f32 --kv-precision f32 with --weights fp32.",
            **evidence,
        )


def first_difference(pair: tuple[Row, Row]) -> tuple[str, dict[str, int | str]]:
    one, other = (row["text"] for row in pair)
    parting = next(
        (index for index, (x, y) in enumerate(zip(one, other, strict=False)) if x != y),
        min(len(one), len(other)),
    )
    before, after = (excerpt(text[max(0, parting - 15) :], 50) for text in (one, other))
    where = f'It first parts at character {parting + 1}: "{before}" became "{after}".'
    return where, {"character": parting + 1, "a": before, "b": after}
