"""Point out a head for multi-token prediction (MTP) that a model has, and that no case of it uses."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.devices import kind_of
from ovbench.schema.finding import Code, Finding

UNUSED_MTP_HEAD = Code(
    "unused-mtp-head",
    severity="info",
    symptom="figures",
    cause="The model has a head for multi-token prediction, which may make it faster, and no case used that.",
    cure="Add `--draft-model mtp`. In `run` and `sweep`, `none,mtp` measures the gain.",
    bends_timings=False,
)


def unused_mtp_head(rows: Sequence[SpeedRow]) -> Iterator[Finding]:
    """Yield a note for each such model. Only rows that could have used the head count."""
    with_head = [row for row in rows if row.case.model.mtp_head and kind_of(row.case.device) != "NPU"]
    for model_rows in group_rows(with_head, "model"):
        greedy = [row for row in model_rows if not row.workload.sampling.temperature]
        if greedy and not any(_drafts_with_mtp(row) for row in model_rows):
            name = greedy[0].case.model.name
            yield UNUSED_MTP_HEAD.about(
                greedy, f"{name} has a head for multi-token prediction (MTP), which was not used."
            )


def _drafts_with_mtp(row: SpeedRow) -> bool:
    speculation = row.case.speculation
    return speculation is not None and speculation.head == "mtp"
