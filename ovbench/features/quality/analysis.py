"""Turn stored scores into quality rows: one row for each host and case.

An evaluation is one thing that every case is scored on, such as a text or an lm-eval task. Its trial holds
the raw scores, and the record stores the evaluations as `exams`. A row's `place` is the pair of its host and
its case. A speed row holds a case's timings on one prompt. A `*_path` names the method of scoring.
"""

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
from ovbench.schema.model import ModelInfo
from ovbench.schema.quality import (
    ChoiceScore,
    Continuations,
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

_DETAIL_KEYS = (
    "text_name",
    "text_id",
    "tokenizer_id",
    "window",
    "stride",
    "reference",
    "acc_task",
    "scoring_path",
    "divergence_path",
    "greedy_outputs",
)
KEYS = (*_DETAIL_KEYS, "tasks")
"""The keys that scoring gives to a row, besides those of the quality metrics."""
_METRICS_BY_EVALUATION_KIND: dict[str, Sequence[Metric]] = {
    "text": (*metrics.TEXT_METRICS, *metrics.CHANGE_METRICS),
    "divergence": metrics.DIVERGENCE_METRICS,
    "greedy": metrics.GREEDY_METRICS,
    "choices": metrics.ACCURACY_METRICS,
    "task": metrics.ACCURACY_METRICS,
}
_REFERENCE_METRICS = (*metrics.CHANGE_METRICS, *metrics.DIVERGENCE_METRICS, *metrics.GREEDY_METRICS)
_NO_REFERENCE = "there is no --reference"
# These properties decide where a model runs, and not what it computes.
_PLACEMENT_PROPERTIES = {NAMED_PROPERTIES["core_type"], NAMED_PROPERTIES["pinning"]}


def quality_rows(stored: Stored) -> list[Row]:
    """Make one row for each host and case that was scored."""
    record = stored.record
    names = case_names(record.cases)
    trials_by_place = _scoring_trials_by_place(stored)
    rows = []
    for host_id, case_id in itertools.product(record.hosts, record.cases):
        if (host_id, case_id) not in trials_by_place:
            continue
        row = Row(
            id=content_id(record.started_at, host_id, case_id, "quality"),
            kind="quality",
            record=record,
            host=record.hosts[host_id],
            case_id=case_id,
            case=record.cases[case_id],
            trials=trials_by_place[host_id, case_id],
            is_copied_to_speed_rows=True,
        )
        settings = case_settings(row)
        # The size is set again with the figures, which puts its column among theirs in summary.csv.
        del settings["size_mb"]
        figures = _quality_values(row.case, record.exams, row.trials)
        row.values = {**identity_values(row, names[case_id]), **settings, **figures, "warnings": []}
        rows.append(row)
    return rows


def copy_into_speed_rows(
    score_rows: Sequence[Row], findings: list[Finding], speed_rows: Sequence[SpeedRow]
) -> list[Finding]:
    """Copy each case's quality values into its speed rows, and return the findings pointed at those rows.

    A finding about a case without speed rows keeps pointing at the case's quality row.
    """
    scores_by_place = {row.place: row for row in score_rows}
    speed_ids_by_score_id: dict[str, list[str]] = defaultdict(list)
    for row in speed_rows:
        if scores := scores_by_place.get(row.place):
            row.values |= {key: scores[key] for key in (*metrics.QUALITY_METRICS, *KEYS)}
            row.values["null_reasons"] |= scores["null_reasons"]
            speed_ids_by_score_id[scores["id"]].append(row["id"])

    repointed = []
    for finding in findings:
        row_ids = []
        for score_id in finding.rows:
            row_ids += speed_ids_by_score_id.get(score_id, [score_id])
        repointed.append(finding.model_copy(update={"rows": tuple(row_ids)}))
    return repointed


def quality_of(analysed: Analysed, summary: CaseSummary, key: str) -> Row | None:
    """Return the quality row that gives a timed case its value for `key`, or None if no row does.

    The case's own row comes first. Otherwise the row of a case that computes the same stands in for it.
    """
    speed_row = summary.first
    score_rows = [row for row in analysed.of_kind("quality") if row[key] is not None]
    for row in score_rows:
        if row.place == speed_row.place:
            return row
    computation = _computation(speed_row.case)
    for row in score_rows:
        if _computation(row.case) == computation:
            return row
    return None


def accuracy_basis(scores: Row) -> tuple[str, float | None]:
    """Return the task of a row's accuracy, and its number of items.

    Two accuracies compare only where both of these are the same.
    """
    task = scores["acc_task"]
    return task, scores["tasks"][task].get("items")


def _scoring_trials_by_place(stored: Stored) -> dict[tuple[str, str], list[Trial]]:
    """Group the trials of evaluations by host id and case id."""
    # Only the latest trial of an evaluation counts, since --resume scores again what failed.
    latest = {}
    for trial in stored.trials:
        if trial.workload_id in stored.record.exams:
            latest[trial.schedule_key] = trial

    trials_by_place = defaultdict(list)
    for trial in latest.values():
        trials_by_place[trial.host_id, trial.case_id].append(trial)
    return trials_by_place


def _quality_values(case: Case, evaluations: Mapping[str, Evaluation], trials: Iterable[Trial]) -> Values:
    """Return the values that a case's scores give to its row, with the reason for each null metric."""
    values: Values = dict.fromkeys((*metrics.QUALITY_METRICS, *_DETAIL_KEYS))
    values["tasks"] = {}
    # Every metric gets a reason here. Only the reasons of those that stay null are kept.
    reasons = _reason_for_all(metrics.TEXT_METRICS, "no text was scored")
    reasons |= _reason_for_all(_REFERENCE_METRICS, _NO_REFERENCE)
    reasons |= _reason_for_all(metrics.ACCURACY_METRICS, "there are no --choices or --tasks")

    payloads = {trial.workload_id: trial.payload for trial in trials}
    for evaluation_id, evaluation in evaluations.items():
        payload = payloads.get(evaluation_id)
        for metric in _METRICS_BY_EVALUATION_KIND[evaluation.kind]:
            reasons[metric.key] = _why_null(payload, metric)
        if isinstance(payload, Score):
            _add_score(values, evaluation, payload)

    if reference := _reference_of(evaluations.values()):
        values["reference"] = reference.source
        if values["perplexity"]:
            # The text was scored, so only the reference can be at fault. The divergence's reason says how.
            reasons |= _reason_for_all(metrics.CHANGE_METRICS, reasons["kl_mean"])
    else:
        reasons |= _reason_for_all(metrics.CHANGE_METRICS, _NO_REFERENCE)

    values["size_mb"] = case.size_mb
    reasons["size_mb"] = "the server does not tell"
    values["null_reasons"] = {key: reason for key, reason in reasons.items() if values[key] is None}
    return values


def _reason_for_all(null_metrics: Iterable[Metric], reason: str) -> dict[str, str]:
    return {metric.key: reason for metric in null_metrics}


def _reference_of(evaluations: Iterable[Evaluation]) -> ModelInfo | None:
    for evaluation in evaluations:
        if evaluation.reference:
            return evaluation.reference
    return None


def _add_score(values: Values, evaluation: Evaluation, score: Score) -> None:
    """Put the figures of one evaluation into a row's values."""
    match score.result:
        case TextScore() as text:
            values |= metrics.text_figures(text)
            values |= {
                "text_name": evaluation.name,
                "text_id": content_id(evaluation.content_hash, evaluation.limit, text.window, text.stride),
                "tokenizer_id": text.tokens_hash,
                "window": text.window,
                "stride": text.stride,
            }
        case Divergence() as divergence:
            values |= metrics.divergence_figures(divergence)
            # Its method is kept apart, so it does not set "scoring_path" below.
            values["divergence_path"] = score.path
            return
        case GreedyOutputs() as greedy:
            values |= metrics.greedy_figures(greedy)
            values["greedy_outputs"] = [_greedy_output_values(output) for output in greedy.outputs]
        case ChoiceScore() as choices:
            _add_tasks(values, evaluation.name, {evaluation.name: metrics.choice_figures(choices)})
        case TaskScore() as task:
            _add_tasks(values, evaluation.name, task.figures)
    if not values["scoring_path"]:
        values["scoring_path"] = score.path


def _greedy_output_values(output: Continuations) -> Values:
    texts = output.model_dump(include={"opening", "text", "reference_text"})
    return texts | {"parts_at": metrics.first_differing_token(output)}


def _add_tasks(values: Values, name: str, figures_by_task: Mapping[str, Mapping[str, float | None]]) -> None:
    """Add the figures of the evaluation `name`, which may hold several tasks, to a row's values.

    The row's own accuracy is that of the first evaluation that has one. Of several tasks, the one called
    `name` gives it, or else the first.
    """
    values["tasks"] |= figures_by_task
    main_task = name
    if figures_by_task and name not in figures_by_task:
        main_task = next(iter(figures_by_task))
    figures = figures_by_task.get(main_task, {})
    if values["acc_task"] is None and figures.get("acc") is not None:
        values |= {metric.key: figures.get(metric.key) for metric in metrics.ACCURACY_METRICS}
        values["acc_task"] = main_task


def _why_null(payload: object, metric: Metric) -> str:
    """Say why a metric would be null, given the payload of its evaluation's trial or None for no trial."""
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
    """Return a value that is equal for two cases whose scores must be the same."""
    model = case.model.content_hash or case.model
    properties = {key: value for key, value in case.properties.items() if key not in _PLACEMENT_PROPERTIES}
    return model, case.device, properties, case.lora, case.python
