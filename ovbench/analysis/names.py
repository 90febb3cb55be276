"""Short names for cases, workloads and hosts, which say just what tells them apart.

A name is a "stem", such as a model's label, and then a word for each "trait" (setting) that differs among the
things with that stem: "qwen int4 8 threads". Each function returns its names under the keys that it is given.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits, trait_word, workload_traits
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.machine import Host

_KEY_CHARS_IN_NAME = 4


class _Unnamed(NamedTuple):
    """A case, a workload or a host that is to be named."""

    stem: str
    traits: Traits


def case_names(cases: Mapping[str, Case], stems: Mapping[str, str] | None = None) -> dict[str, str]:
    """Name each case by its label, or by its entry in `stems`, and by the settings that tell it apart."""
    items = {}
    for key, case in cases.items():
        stem = stems[key] if stems else case.label
        items[key] = _Unnamed(stem, case_traits(case))
    return _tell_apart(items)


def workload_names(workloads: Mapping[str, Workload]) -> dict[str, str]:
    """Name each workload by its prompt's id and the settings that tell it apart.

    Workloads that differ only in their mode get the same name, since the mode has a column or a colour of its
    own everywhere.
    """
    ids_without_mode = {}
    items = {}
    for key, workload in workloads.items():
        # Any mode would do, as long as all get the same.
        id_without_mode = workload.model_copy(update={"mode": "eos"}).id
        ids_without_mode[key] = id_without_mode
        items[id_without_mode] = _Unnamed(workload.prompt.id, workload_traits(workload))
    names = _tell_apart(items)
    return {key: names[ids_without_mode[key]] for key in workloads}


def with_turn(name: str, workload: Workload, turn: int) -> str:
    """Add the turn to a workload's name if it is a conversation."""
    return f"{name} turn {turn}" if workload.is_conversation else name


def host_names(hosts: Mapping[str, Host]) -> dict[str, str]:
    """Name each host. Machines with one name, such as "localhost", are told apart by their CPU and cores."""
    items = {}
    for key, host in hosts.items():
        items[key] = _Unnamed(host.name, {"cpu": host.cpu, "cores": host.usable_cores})
    return _tell_apart(items)


def _tell_apart(items: Mapping[str, _Unnamed]) -> dict[str, str]:
    """Name each item by its stem and its differing traits. Equal names get the start of the item's key."""
    values_in_group = _trait_values(items)
    names = {}
    for key, item in items.items():
        words = [item.stem]
        for trait, value in item.traits.items():
            if len(values_in_group[_group(item, trait)]) > 1:
                words.append(_word(trait, value))
        names[key] = " ".join(word for word in words if word)
    uses = Counter(names.values())
    for key, name in names.items():
        if uses[name] > 1:
            names[key] = f"{name} #{key[:_KEY_CHARS_IN_NAME]}"
    return names


def _trait_values(items: Mapping[str, _Unnamed]) -> dict[tuple[object, ...], set[Scalar | None]]:
    """Collect the values that each trait takes, by the key that `_group` gives."""
    all_traits: set[str] = set()
    for item in items.values():
        all_traits.update(item.traits)
    values_in_group = defaultdict(set)
    for item in items.values():
        # A trait that only some items have tells them apart too.
        for trait in all_traits:
            value = item.traits.get(trait)
            # Having no draft length is no difference to name: the draft model or the lookup shows that.
            if trait == "assistant_tokens" and value is None:
                continue
            values_in_group[_group(item, trait)].add(value)
    return values_in_group


def _group(item: _Unnamed, trait: str) -> tuple[object, ...]:
    """Return a key that is equal for the items among which this trait is compared."""
    if trait in RECIPE_KEYS:
        # Settings that refine a weight format, such as the group size, are compared only within that format.
        return item.stem, trait, item.traits.get("weights")
    return item.stem, trait


def _word(trait: str, value: Scalar | None) -> str:
    """Return the words for a trait's value. A host's CPU is shown by its bare name, not as cpu=NAME."""
    if trait == "cpu":
        return str(value or "")
    return trait_word(trait, value)
