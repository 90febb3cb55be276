"""What stored trials of an embedder show, without a model."""

import pytest

from ovbench.analysis.analysed import analyse
from ovbench.schema.trial import Retrieval
from tests.builders import case, stored, workload


@pytest.mark.parametrize(
    ("cosine", "differs"), [(None, False), (0.99, False), (0.97, True), (0.0, True), (-0.5, True)]
)
def test_a_low_cosine_with_the_reference_is_a_finding(cosine, differs):
    embedder = case().model_copy(update={"model": case().model.model_copy(update={"kind": "embedding"})})
    calls = Retrieval(calls_ms=(5.0,), item_tokens=(8,), cosine_min=cosine)
    (row,) = analyse(stored([(embedder, workload(), calls)])).rows
    assert ("differs-from-reference" in row["warnings"]) == differs
