"""What `doctor` takes from a result, and where it will write its page."""

import pytest

import ovbench
from ovbench.features.doctor.page import check_place
from ovbench.features.doctor.run import DoctorRequest, for_a_result
from ovbench.schema.progress import Progress
from tests.builders import case, generation, save, stored, workload
from tests.report.samples import LOOPING


def test_the_case_and_the_prompts_that_looped_are_taken(tmp_path):
    entries = [
        (case("sound"), workload("a", "First"), generation()),
        (case("looping", device="GPU"), workload("a", "First"), generation()),
        (case("looping", device="GPU"), workload("b", "Second"), generation(ids=LOOPING)),
    ]
    request = for_a_result(DoctorRequest(str(save(stored(entries), tmp_path / "r")), ("Mine",)), Progress())
    assert (request.model, request.prompts, request.device) == ("org/m", ("Mine", "Second"), "GPU")


def test_a_result_without_a_loop_is_refused(tmp_path):
    with pytest.raises(ovbench.InputError, match="loops in the result"):
        ovbench.doctor(save(stored([(case(), workload(), generation())]), tmp_path / "r"))


@pytest.mark.parametrize("name", ["notes.html", ".", "missing/page.html"])
def test_the_page_replaces_nothing_of_the_users(name, tmp_path):
    (tmp_path / "notes.html").write_text("mine", encoding="utf-8")
    with pytest.raises(ovbench.InputError, match="--report"):
        check_place(tmp_path / name)


def test_a_made_up_prompt_is_taken_without_its_template(tmp_path):
    said = generation(ids=LOOPING, made_up_prompt="<user>Explain rain, snow</user>")
    folder = save(stored([(case(), workload("in34", "Some prose", input_tokens=34), said)]), tmp_path / "r")
    assert for_a_result(DoctorRequest(str(folder)), Progress()).prompts == ("Explain rain, snow",)
