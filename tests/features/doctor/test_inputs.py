"""What `doctor` takes from a result, and where it will write its page."""

import pytest

import ovbench
from ovbench.features.doctor.answers import Answer, Probe
from ovbench.features.doctor.from_result import resolve_result
from ovbench.features.doctor.page import check_page_path, write_page
from ovbench.features.doctor.run import Diagnosis, DoctorRequest
from ovbench.features.quality.findings import QUANTIZATION_DAMAGE
from ovbench.schema.description import Description
from ovbench.schema.model import Footprint, Recipe
from ovbench.schema.progress import Progress
from ovbench.schema.trial import Process
from tests.builders import case, generation, output, save, stored, workload
from tests.report.samples import LOOPING, holding, variant


def test_the_case_and_the_prompts_that_looped_are_taken(tmp_path):
    entries = [
        (case("sound"), workload("a", "First"), generation()),
        (case("looping", device="GPU"), workload("a", "First"), generation()),
        (case("looping", device="GPU"), workload("b", "Second"), generation(ids=LOOPING)),
    ]
    request = resolve_result(DoctorRequest(str(save(stored(entries), tmp_path / "r")), ("Mine",)), Progress())
    assert (request.model, request.prompts, request.device) == ("org/m", ("Mine", "Second"), "GPU")


def test_a_result_without_a_loop_is_refused(tmp_path):
    with pytest.raises(ovbench.InputError, match="loops in the result"):
        ovbench.doctor(save(stored([(case(), workload(), generation())]), tmp_path / "r"))


@pytest.mark.parametrize("name", ["notes.html", ".", "missing/page.html"])
def test_the_page_replaces_nothing_of_the_users(name, tmp_path):
    (tmp_path / "notes.html").write_text("mine", encoding="utf-8")
    with pytest.raises(ovbench.InputError, match="--report"):
        check_page_path(tmp_path / name)


def test_a_made_up_prompt_is_taken_without_its_template(tmp_path):
    said = generation(ids=LOOPING, made_up_prompt="<user>Explain rain, snow</user>")
    folder = save(stored([(case(), workload("in34", "Some prose", input_tokens=34), said)]), tmp_path / "r")
    assert resolve_result(DoctorRequest(str(folder)), Progress()).prompts == ("Explain rain, snow",)


def with_random_weights(weights):
    recipe = Recipe(weights=weights, random_weights=True)
    model = variant(weights).model.model_copy(update={"recipe": recipe})
    return variant(weights).model_copy(update={"model": model})


def as_a_folder(weights, parameters=100):
    facts = {"source": f"./{weights}", "architecture": "llama", "vocab_size": 99}
    footprint = Footprint(bytes_per_token=1, layer_parameters=parameters)
    model = variant(weights).model.model_copy(update=facts | {"footprint": footprint})
    return variant(weights).model_copy(update={"model": model})


@pytest.mark.parametrize(
    ("looping", "other", "other_loops", "reference"),
    [
        (variant("int4"), variant("fp16"), False, "org/m"),
        (as_a_folder("int4"), as_a_folder("fp16"), False, "./fp16"),
        (as_a_folder("int4"), as_a_folder("fp16", parameters=300), False, None),
        (variant("int4"), variant("fp16"), True, None),
        (variant("int4").model_copy(update={"device": "GPU"}), variant("fp16"), False, None),
        (variant("int4"), with_random_weights("fp16"), False, None),
        (variant("fp16"), variant("int4"), False, None),
    ],
)
def test_the_same_model_with_larger_weights_is_the_reference_if_it_does_not_loop(
    tmp_path, looping, other, other_loops, reference
):
    loading = {"process": Process(load_s=1, memory=holding(1), description=Description(backend=""))}
    said = generation(ids=LOOPING) if other_loops else generation()
    entries = [(looping, workload(), generation(ids=LOOPING), loading), (other, workload(), said, loading)]
    folder = save(stored(entries), tmp_path / "r")
    assert resolve_result(DoctorRequest(str(folder)), Progress()).reference == reference
    assert resolve_result(DoctorRequest(str(folder), reference="mine"), Progress()).reference == "mine"
    (advice,) = (found for found in ovbench.read_results(folder).findings if found["code"] == "greedy-loop")
    assert ("Small and base models" in advice["message"]) == (reference is None)
    assert ("With fp16 weights it does not" in advice["message"]) == (reference is not None)


def test_a_case_with_broken_output_is_no_reference(tmp_path):
    broken = generation(ids=tuple(range(20, 54)), text="\ufffd" * 60)
    entries = [(variant("int4"), workload(), generation(ids=LOOPING)), (variant("fp16"), workload(), broken)]
    folder = save(stored(entries), tmp_path / "r")
    assert resolve_result(DoctorRequest(str(folder)), Progress()).reference is None


def test_the_page_opens_with_the_cause_in_words_and_highlights_the_loop(tmp_path):
    text = "Well:" + " <again>" * 9
    answer = Answer(Probe(text="Why?", ids=(1,), new_tokens=34), output(LOOPING, None, text), text)
    cause = QUANTIZATION_DAMAGE.finding("The int4 weights have lost a quarter.")
    write_page(tmp_path / "page.html", Diagnosis("m", tmp_path, [cause], [], [answer], []), None, ["ovbench"])
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.partition("<h2>")[2].startswith(cause.message)
    assert f'Well:<span class="loop">{" &lt;again&gt;" * 9}</span>' in page
