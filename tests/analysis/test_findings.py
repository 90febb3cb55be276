import pytest

from ovbench.analysis.analysed import analyse
from ovbench.schema.description import Description
from ovbench.schema.trial import Process
from tests.builders import case, generation, output, stored, workload


@pytest.mark.parametrize(
    ("raw", "template", "forced", "broken"),
    [
        (True, "{{ messages }}", "more words", False),
        (True, "{{ messages }}", "", True),
        (True, None, "more words", True),
        (False, "{{ messages }}", "more words", True),
    ],
)
def test_a_chat_model_that_ends_at_once_on_bare_text_is_not_broken(raw, template, forced, broken):
    written = output(tuple(range(20, 28)), 1, forced).model_copy(update={"answer": ""})
    loaded = {"process": Process(load_s=1, description=Description(backend="genai", chat_template=template))}
    asked = workload(mode="fixed", max_new_tokens=8, formatting={"raw": raw})
    findings = analyse(stored([(case(), asked, generation(outputs=[written]), loaded)])).findings
    assert ("broken-output" in [finding.code for finding in findings]) == broken
