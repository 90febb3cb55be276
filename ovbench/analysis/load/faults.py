"""Levels and requests that failed, and answers that are broken."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ovbench.analysis.diagnosis.output import broken_output
from ovbench.analysis.load.curve import Curve, naming
from ovbench.analysis.load.rows import LoadRow
from ovbench.analysis.servers import SERVER_REMEDIES
from ovbench.schema.finding import Finding
from ovbench.schema.load import Request
from ovbench.schema.text import excerpt, shell_line
from ovbench.schema.trial import Failure, Output

_MOST_REASONS = 4


def _lost_levels(curve: Curve) -> Iterator[Finding]:
    remedies = {
        "timeout": "Raise --timeout, or lower the load.",
        "crash": "Check that memory did not run out; --kv-cache-tokens makes the cache smaller.",
        "error": "Change what the message names.",
    }
    remedies |= SERVER_REMEDIES if curve.is_served else {}
    hit: dict[Failure, dict[str, LoadRow]] = {}
    for row in curve.rows:
        for trial in curve.level(row).trials:
            if isinstance(trial.payload, Failure):
                hit.setdefault(trial.payload, {})[row["id"]] = row
    for failure, by_id in hit.items():
        rows = list(by_id.values())
        message = f"The level of {naming(rows)} failed at {failure.stage}: {failure.message}"
        evidence: dict[str, Any] = {"cause": failure.cause, "stage": failure.stage}
        yield curve.about(rows, "case-failed", "error", message, remedies[failure.cause], **evidence)


def _unanswered(curve: Curve) -> Iterator[Finding]:
    room = "the server's own limit" if curve.is_served else "--kv-cache-tokens"
    room += " or --max-in-flight" if curve.rows[0]["rate"] else ""
    kinds: list[tuple[str, tuple[str, ...], str]] = [
        ("failed", ("failed", "timeout"), "Change what the message names; for a timeout, raise --timeout."),
        ("dropped", ("dropped",), f"Lower the load, or raise {room}."),
    ]
    for key, outcomes, remedy in kinds:
        if not (hit := [row for row in curve.rows if row[key]]):
            continue
        reasons = Counter(each.error or "" for row in hit for each in curve.level(row).requests(*outcomes))
        counts = ", ".join(f"{row[key]:,} of {row['requests']:,} at {row['level']}" for row in hit)
        message = (
            f"Requests {'failed' if key == 'failed' else 'were dropped'}: {counts}. The latencies leave them "
            f"out. {'Most often' if len(reasons) > 1 else 'Why'}: "
            f"{excerpt(reasons.most_common(1)[0][0], 300)}"
        )
        severe = key == "failed" or not all(row["completed"] for row in hit)
        evidence = dict(reasons.most_common(_MOST_REASONS))
        yield curve.about(
            hit, f"requests-{key}", "error" if severe else "warning", message, remedy, reasons=evidence
        )


def _broken_answers(curve: Curve) -> Iterator[Finding]:
    def fault(request: Request) -> str | None:
        output = Output(
            token_ids=request.token_ids,
            token_count=request.output_tokens or 0,
            finish_reason="length",
            end_token_at=request.end_token_at,
            text=request.answer,
            answer=request.answer,
        )
        return broken_output(output)

    faults = {
        row["id"]: list(filter(None, map(fault, curve.level(row).requests("completed"))))
        for row in curve.rows
    }
    if hit := [row for row in curve.rows if faults[row["id"]]]:
        named = naming(hit, lambda row: f"{len(faults[row['id']]):,} of {row['completed']:,} answers")
        message = f"These timings are of broken output at {named}, such as {faults[hit[0]['id']][0]}."
        remedy = "To find the cause:\n" + shell_line(["ovbench", "doctor", curve.case.model.source])
        yield curve.about(hit, "broken-output", "error", message, remedy)


FAULTS = (_lost_levels, _unanswered, _broken_answers)
