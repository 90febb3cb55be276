"""The model that a user gives to lm-eval."""

import contextlib
import warnings

import pytest

from ovbench.features.quality.session import ScoringSession
from ovbench.schema.progress import Progress
from ovbench.worker.supervisor import Worker
from tests import builders
from tests.features.quality.scripted_runtime import RUNTIME


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [("unfused", 1), ("plain", 0)])
def test_a_fall_back_to_sdpa_gives_one_warning(scripted_runtime, kind, count):
    from lm_eval.api.instance import Instance

    from ovbench.features.quality.harness import HarnessModel

    with Worker(RUNTIME) as worker, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ScoringSession(worker, builders.case(properties={"MODEL": kind}), "", 60, Progress())
        model = HarnessModel(session, tells_greedy=False, cleanup=contextlib.ExitStack())
        for _ in range(2):
            model.loglikelihood([Instance("loglikelihood", {}, ("ab", "c"), 0)])
    said = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert ["ran with SDPA: no fused attention" in message for message in said] == [True] * count
