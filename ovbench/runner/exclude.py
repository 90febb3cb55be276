"""Which workloads of which cases a plan's exclude rules leave."""

from collections.abc import Iterable, Mapping, Sequence

from ovbench.schema.axes import Traits, case_traits, workload_traits
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import nearest_key

_ALIASES = {"models": "model", "prompt_id": "prompt"}
_SYNONYMS = {"on": "true", "off": "false", "none": "false"}


def kept_workloads(
    rules: Sequence[Mapping[str, Sequence[Scalar]]], cases: Sequence[Case], workloads: Mapping[str, Workload]
) -> list[tuple[str, ...]]:
    """For each case, the ids of the workloads that no rule excludes."""
    everything = tuple(workloads)
    if not rules:
        return [everything] * len(cases)
    of_cases = [_of_case(case) for case in cases]
    of_workloads = {key: _of_workload(workload) for key, workload in workloads.items()}
    case_keys, workload_keys = _keys(of_cases), _keys(of_workloads.values())
    excluded: list[set[str]] = [set() for _ in cases]
    for number, rule in enumerate(rules, start=1):
        wanted = {
            _known(key, case_keys | workload_keys): set(map(_plain, values)) for key, values in rule.items()
        }
        hit_cases = [index for index, own in enumerate(of_cases) if _matches(own, wanted, case_keys)]
        hit_workloads = {key for key, own in of_workloads.items() if _matches(own, wanted, workload_keys)}
        if not hit_cases or not hit_workloads:
            written = ", ".join(f"{key} = {'/'.join(map(str, values))}" for key, values in rule.items())
            raise InputError(
                f"exclude rule {number} ({written}) matches nothing.", "Check its values, or remove it."
            )
        for index in hit_cases:
            excluded[index] |= hit_workloads
    return [tuple(key for key in everything if key not in out) if out else everything for out in excluded]


def _of_case(case: Case) -> dict[str, set[str]]:
    values = _as_texts({"label": case.label, "model": case.model.source, **case_traits(case)})
    values["model"] |= {_plain(case.model.name), _plain(case.label)}
    # GPU also means GPU.0 and GPU.1.
    values["device"].add(_plain(case.device.partition(".")[0]))
    if case.speculation and case.speculation.draft:
        values["draft_model"].add(_plain(case.speculation.draft.source))
    if case.lora:
        values["lora"].add(_plain(case.lora.source))
    return values


def _of_workload(workload: Workload) -> dict[str, set[str]]:
    own: Traits = {"prompt": workload.prompt.id, "input_tokens": workload.input_tokens, "mode": workload.mode}
    return _as_texts(own | workload_traits(workload))


def _as_texts(traits: Traits) -> dict[str, set[str]]:
    return {key: {_plain(value)} for key, value in traits.items()}


def _plain(value: Scalar | None) -> str:
    text = str(value).lower()
    return _SYNONYMS.get(text, text)


def _keys(all_values: Iterable[Mapping[str, object]]) -> set[str]:
    return {key for values in all_values for key in values}


def _known(written: str, keys: set[str]) -> str:
    key = _ALIASES.get(written, written.replace("-", "_"))
    if key not in keys:
        raise InputError(
            f'exclude has no key "{written}".', f'The nearest one is "{nearest_key(key, keys)}".'
        )
    return key


def _matches(own: Mapping[str, set[str]], wanted: Mapping[str, set[str]], keys: set[str]) -> bool:
    return all(values & own.get(key, set()) for key, values in wanted.items() if key in keys)
