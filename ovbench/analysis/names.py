"""Short names for cases, workloads and hosts, which say just what tells them apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits, trait_word, workload_traits
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.machine import Host
from ovbench.schema.trial import UNKNOWN

Values = dict[str, Any]
"""A row of any kind, by its keys, as --json shows it."""


def case_names(cases: Mapping[str, Case]) -> dict[str, str]:
    return _tell_apart({key: (case.label, case_traits(case)) for key, case in cases.items()})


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


def prompt_in_words(row: Values, key: str = "workload") -> str:
    """The name of a prompt that was made to a length says that length."""
    name, length = str(row.get(key) or ""), row.get("input_tokens")
    is_made_up = length and row.get("prompt_id") == f"in{length}"
    return name.replace(row["prompt_id"], f"{length:,} input tokens", 1) if is_made_up else name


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


def method(row: Values) -> tuple[str, ...]:
    """Empty for our own, unstreamed measurement on the runtime's clock."""
    if (source := row.get("source", "ovbench")) != "ovbench":
        return (f"from {source}",)
    if row.get("clock") == "client":
        return ("client clock",)
    return ("streamed",) if row.get("streamed") else ()


def conditions(row: Values) -> tuple[str, ...]:
    """How a row was measured, where that is unusual. Figures with unlike conditions are kept apart."""
    return (*method(row), *(["warm cache"] if row.get("cache") == "warm" else []))


def marked(name: str, marks: Iterable[str]) -> str:
    # An imported case's label names its tool already.
    said = ", ".join(mark for mark in marks if f"({mark.removeprefix('from ')})" not in name)
    return f"{name} ({said})" if name and said else name or said


def case_namer(rows: Iterable[Values], *, short: bool = False) -> Callable[[Values], str]:
    """Names a row's case, with its host if there are several. `short` leaves out a label that all have."""
    places = {(row["host"], row["label"], row["case"]) for row in rows}
    several_labels = len({label for _, label, _ in places}) > 1
    # An imported file names no host, which is worth saying only where it tells two rows apart.
    named = {host for host, _, _ in places if not host.startswith(UNKNOWN)}
    hosts_of = Counter(case for _, _, case in places)

    def name(row: Values) -> str:
        case = str(row["case"])
        if short and not several_labels:
            case = case.removeprefix(row["label"]).strip()
        if hosts_of[row["case"]] > 1 or (len(named) > 1 and row["host"] in named):
            return f"{case} on {row['host']}" if case else str(row["host"])
        return case or "plain"

    return name


def some_are_warned(warnings: Iterable[object]) -> bool:
    """A mark on every row would tell nothing."""
    return len(set(map(bool, warnings))) > 1


def flat(row: Mapping[str, Any]) -> dict[str, Any]:
    """With each OpenVINO property as a key of its own."""
    return {**(row.get("properties") or {}), **row}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def in_mode(mode: str | None) -> str:
    """Only a language model has modes."""
    return f" in {mode} mode" if mode else ""
