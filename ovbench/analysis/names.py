"""Short names for cases, workloads and hosts, which say just what tells them apart."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits, trait_word, workload_traits
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.machine import Host


def case_names(cases: Mapping[str, Case], stems: Mapping[str, str] | None = None) -> dict[str, str]:
    """Name each case by its label, or by its entry in `stems`, and by the settings that tell it apart."""
    stems = stems or {key: case.label for key, case in cases.items()}
    return _tell_apart({key: (stems[key], case_traits(case)) for key, case in cases.items()})


def workload_names(workloads: Mapping[str, Workload]) -> dict[str, str]:
    """The mode is left out, since it has a column or a colour of its own everywhere."""
    without_mode = {
        key: workload.model_copy(update={"mode": "eos"}).id for key, workload in workloads.items()
    }
    names = _tell_apart(
        {without_mode[key]: (each.prompt.id, workload_traits(each)) for key, each in workloads.items()}
    )
    return {key: names[without_mode[key]] for key in workloads}


def with_turn(name: str, workload: Workload, turn: int) -> str:
    return f"{name} turn {turn}" if workload.is_conversation else name


def host_names(hosts: Mapping[str, Host]) -> dict[str, str]:
    """Two machines can have one name, as "localhost" or a cloud image's."""
    return _tell_apart(
        {key: (host.name, {"cpu": host.cpu, "cores": host.usable_cores}) for key, host in hosts.items()}
    )


def _tell_apart(items: Mapping[str, tuple[str, Traits]]) -> dict[str, str]:
    """Each item is a stem and its traits. A trait is named if it differs among the items of one stem."""

    def among(stem: str, traits: Traits, trait: str) -> tuple[object, ...]:
        # A group size is no news where the formats differ anyway.
        return stem, trait, traits.get("weights") if trait in RECIPE_KEYS else None

    seen: dict[tuple[object, ...], set[Scalar | None]] = defaultdict(set)
    # What only some cases set tells them apart too.
    unset = {trait: None for _, traits in items.values() for trait in traits}
    for stem, traits in items.values():
        for trait, value in (unset | traits).items():
            # Guessing or not is told by the draft model or the lookup.
            if value is not None or trait != "assistant_tokens":
                seen[among(stem, traits, trait)].add(value)
    names = {}
    for key, (stem, traits) in items.items():
        differing = [trait for trait in traits if len(seen[among(stem, traits, trait)]) > 1]
        words = [
            str(traits[trait] or "") if trait == "cpu" else trait_word(trait, traits[trait])
            for trait in differing
        ]
        names[key] = " ".join(filter(None, [stem, *words]))
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} #{key[:4]}" for key, name in names.items()}
