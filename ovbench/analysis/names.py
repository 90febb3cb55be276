"""Short names that tell Cases, and Workloads, apart by just the settings in which they differ."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from ovbench.schema.case import Case, Workload
from ovbench.schema.text import counted


def case_names(cases: Mapping[str, Case]) -> dict[str, str]:
    return _tell_apart({key: (case.label, _case_traits(case)) for key, case in cases.items()})


def workload_names(workloads: Mapping[str, Workload]) -> dict[str, str]:
    """The mode is left out, since it has a column or a colour of its own everywhere."""
    without_mode = {
        key: workload.model_copy(update={"mode": "eos"}).id for key, workload in workloads.items()
    }
    names = _tell_apart(
        {without_mode[key]: (each.prompt.id, _workload_traits(each)) for key, each in workloads.items()}
    )
    return {key: names[without_mode[key]] for key in workloads}


def _case_traits(case: Case) -> dict[str, str]:
    recipe = case.model.recipe
    return {
        "weights": (recipe.weights if recipe else case.model.weights) or "",
        "device": case.device,
        "threads": counted(case.threads, "thread") if case.threads else "",
        **{key: f"{key}={value}" for key, value in case.properties.items()},
        "prefix_cache": "prefix cache" if case.prefix_cache else "",
    }


def _workload_traits(workload: Workload) -> dict[str, str]:
    return {"max_new_tokens": f"{workload.max_new_tokens} out", "batch": f"batch {workload.batch}"}


def _tell_apart(items: Mapping[str, tuple[str, dict[str, str]]]) -> dict[str, str]:
    """Each item is a stem and its traits. A trait is named if it differs among the items of one stem."""
    traits_by_stem: dict[str, list[dict[str, str]]] = defaultdict(list)
    for stem, traits in items.values():
        traits_by_stem[stem].append(traits)
    varying = {
        stem: {key for key in set().union(*group) if len({traits.get(key) for traits in group}) > 1}
        for stem, group in traits_by_stem.items()
    }
    names = {
        key: " ".join([stem, *(text for trait, text in traits.items() if text and trait in varying[stem])])
        for key, (stem, traits) in items.items()
    }
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} #{key[:4]}" for key, name in names.items()}
