"""What stored trials of an embedder show, without a model."""

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.report.charts.described import described_chart
from ovbench.schema.trial import Retrieval
from tests.builders import case, stored, workload

EMBEDDER = case().model_copy(update={"model": case().model.model_copy(update={"kind": "embedding"})})


@pytest.mark.parametrize(
    ("cosine", "differs"), [(None, False), (0.99, False), (0.97, True), (0.0, True), (-0.5, True)]
)
def test_a_low_cosine_with_the_reference_is_a_finding(cosine, differs):
    calls = Retrieval(calls_ms=(5.0,), item_tokens=(8,), cosine_min=cosine)
    (row,) = analyse(stored([(EMBEDDER, workload(), calls)])).rows
    assert ("differs-from-reference" in row["warnings"]) == differs


def test_a_chart_that_names_no_figure_shows_latency():
    entries = [
        (EMBEDDER, workload(batch=batch), Retrieval(calls_ms=(5.0 * batch,), item_tokens=(8,) * batch))
        for batch in (1, 4)
    ]
    assert described_chart(analyse(stored(entries)), "batch", None, None)[0] == "latency_ms_by_batch"
