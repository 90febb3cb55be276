"""From scores to quality rows: one for each host and case."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.case_summaries import CaseSummary
from ovbench.analysis.metrics import Metric
from ovbench.analysis.names import case_names
from ovbench.analysis.rows import Row, SpeedRow, Values
from ovbench.analysis.settings import case_settings, identity_values
from ovbench.features.quality import metrics
from ovbench.schema.axes import NAMED_PROPERTIES
from ovbench.schema.base import content_id
from ovbench.schema.case import Case
from ovbench.schema.finding import Finding
from ovbench.schema.quality import (
    ChoiceScore,
    Divergence,
    Evaluation,
    GreedyOutputs,
    Score,
    TaskScore,
    TextScore,
    Unavailable,
)
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure, Trial

_FACTS = (
    *("text_name", "text_id", "tokenizer_id", "window", "stride", "reference", "acc_task"),
    *("scoring_path", "divergence_path", "greedy_outputs"),
)
KEYS = (*_FACTS, "tasks")
_METRICS_OF: dict[str, Sequence[Metric]] = {
    "text": (*metrics.TEXT_METRICS, *metrics.CHANGE_METRICS),
    "divergence": metrics.DIVERGENCE_METRICS,
    "greedy": metrics.GREEDY_METRICS,
    "choices": metrics.ACCURACY_METRICS,
    "task": metrics.ACCURACY_METRICS,
}
_NO_REFERENCE = "there is no --reference"
_NOT_ASKED = (
    (metrics.TEXT_METRICS, "no text was scored"),
    ((*metrics.CHANGE_METRICS, *metrics.DIVERGENCE_METRICS, *metrics.GREEDY_METRICS), _NO_REFERENCE),
    (metrics.ACCURACY_METRICS, "there are no --choices or --tasks"),
)
_PLACEMENT = {NAMED_PROPERTIES["core_type"], NAMED_PROPERTIES["pinning"]}


def quality_rows(stored: Stored) -> list[Row]:
    record = stored.record
    names = case_names(record.cases)
    # The latest, since --resume scores again what failed.
    latest = {trial.schedule_key: trial for trial in stored.trials if trial.workload_id in record.exams}
    grouped: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in latest.values():
        grouped[trial.host_id, trial.case_id].append(trial)
    rows = []
    for host_id, case_id in itertools.product(record.hosts, record.cases):
        if (host_id, case_id) not in grouped:
            continue
        row = Row(
            id=content_id(record.started_at, host_id, case_id, "quality"),
            kind="quality",
            record=record,
            host=record.hosts[host_id],
            case_id=case_id,
            case=record.cases[case_id],
            trials=grouped[host_id, case_id],
            stands_in_speed_rows=True,
        )
        settings = case_settings(row)
        # summary.csv has the size among the figures.
        del settings["size_mb"]
        figures = _figures(row.case, record.exams, row.trials)
        row.values = {**identity_values(row, names[case_id]), **settings, **figures, "warnings": []}
        rows.append(row)
    return rows


def put_beside_speed(
    quality: Sequence[Row], findings: list[Finding], rows: Sequence[SpeedRow]
) -> list[Finding]:
    """Copies each case's quality into its speed rows, and points the findings at those."""
    by_case = {row.place: row for row in quality}
    speed_ids: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if scored := by_case.get(row.place):
            row.values |= {key: scored[key] for key in (*metrics.QUALITY_METRICS, *KEYS)}
            row.values["null_reasons"] |= scored["null_reasons"]
            speed_ids[scored["id"]].append(row["id"])
    return [
        finding.model_copy(
            update={"rows": tuple(new for old in finding.rows for new in speed_ids.get(old, [old]))}
        )
        for finding in findings
    ]


def quality_of(analysed: Analysed, summary: CaseSummary, key: str) -> Row | None:
    """The scores that hold `key`: of this very case, else of one that computes the same."""
    first = summary.first
    known = [row for row in analysed.of_kind("quality") if row[key] is not None]
    wanted = _computation(first.case)
    own = (row for row in known if row.place == first.place)
    alike = (row for row in known if _computation(row.case) == wanted)
    return next(own, None) or next(alike, None)


def accuracy_items(scores: Row) -> tuple[str, float | None]:
    """Accuracies compare only on the same items of one task."""
    return scores["acc_task"], scores["tasks"][scores["acc_task"]].get("items")


def _figures(case: Case, evaluations: Mapping[str, Evaluation], trials: Iterable[Trial]) -> Values:
    """The columns that stand beside speed, too."""
    values: Values = {**dict.fromkeys((*metrics.QUALITY_METRICS, *_FACTS)), "tasks": {}}
    reasons = {metric.key: reason for own, reason in _NOT_ASKED for metric in own}
    payloads = {trial.workload_id: trial.payload for trial in trials}
    for key, evaluation in evaluations.items():
        payload = payloads.get(key)
        reasons |= {metric.key: _why_null(payload, metric) for metric in _METRICS_OF[evaluation.kind]}
        if isinstance(payload, Score):
            _add(values, evaluation, payload)
    reference = next((one.reference for one in evaluations.values() if one.reference), None)
    if not reference:
        reasons |= {metric.key: _NO_REFERENCE for metric in metrics.CHANGE_METRICS}
    elif values["perplexity"]:
        reasons |= {metric.key: reasons["kl_mean"] for metric in metrics.CHANGE_METRICS}
    reasons["size_mb"] = "the server does not tell"
    values["reference"] = reference and reference.source
    values["size_mb"] = case.model.size_mb
    return values | {"null_reasons": {key: reason for key, reason in reasons.items() if values[key] is None}}


def _add(values: Values, evaluation: Evaluation, score: Score) -> None:
    match score.result:
        case TextScore() as text:
            values |= metrics.text_figures(text)
            values |= {"text_name": evaluation.name, "window": text.window, "stride": text.stride}
            values["text_id"] = content_id(
                evaluation.content_hash, evaluation.limit, text.window, text.stride
            )
            values["tokenizer_id"] = text.tokens_hash
        case Divergence() as divergence:
            values |= {**metrics.divergence_figures(divergence), "divergence_path": score.path}
            return
        case GreedyOutputs() as greedy:
            values |= metrics.greedy_figures(greedy)
            values["greedy_outputs"] = [
                {**output.model_dump(include={"opening", "text", "reference_text"}), "parts_at": at}
                for output in greedy.outputs
                for at in [metrics.first_differing_token(output)]
            ]
        case ChoiceScore() as choices:
            _add_tasks(values, evaluation.name, {evaluation.name: metrics.choice_figures(choices)})
        case TaskScore() as task:
            _add_tasks(values, evaluation.name, task.figures)
    values["scoring_path"] = values["scoring_path"] or score.path


def _add_tasks(values: Values, name: str, figures: Mapping[str, Mapping[str, float | None]]) -> None:
    """The row's own accuracy is that of the first that has one."""
    values["tasks"] |= figures
    name = name if name in figures else next(iter(figures), name)
    if values["acc_task"] is None and figures.get(name, {}).get("acc") is not None:
        values |= {metric.key: figures[name].get(metric.key) for metric in metrics.ACCURACY_METRICS}
        values["acc_task"] = name


def _why_null(payload: object, metric: Metric) -> str:
    match payload:
        case Failure(message=message):
            return message
        case Score(result=Unavailable(reason=reason)):
            return reason
        case Score(result=GreedyOutputs()):
            return "most outputs equal the reference's"
        case Score(result=TaskScore()):
            return f"no task has {metric.key}"
        case Score():
            return "there are too few samples"
    return "it was not scored yet"


def _computation(case: Case) -> tuple[object, ...]:
    properties = {key: value for key, value in case.properties.items() if key not in _PLACEMENT}
    return case.model.content_hash or case.model, case.device, properties, case.lora, case.python
