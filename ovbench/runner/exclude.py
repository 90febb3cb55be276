"""Apply a plan's exclude rules, which take combinations of cases and workloads out of a sweep.

A rule maps keys to values, such as {"device": ["NPU"], "batch": [4, 8]}. Some keys describe a case (a model
with its settings), and others a workload (a prompt with its lengths). A combination is excluded if for every
key of a rule it has one of that key's values.
"""

from collections.abc import Iterable, Mapping, Sequence

from ovbench.schema.axes import Traits, case_traits, workload_traits
from ovbench.schema.case import Case, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import nearest_key

_KEY_ALIASES = {"models": "model", "prompt_id": "prompt"}
_VALUE_SYNONYMS = {"on": "true", "off": "false", "none": "false"}

_Rule = Mapping[str, Sequence[Scalar]]
_Terms = dict[str, set[str]]
"""For each key, the normalized values that a rule asks for, or by which a case or a workload is matched."""


def kept_workloads(
    rules: Sequence[_Rule], cases: Sequence[Case], workloads: Mapping[str, Workload]
) -> list[tuple[str, ...]]:
    """List for each case the ids of its workloads that no rule excludes. Refuse a rule with no match."""
    all_ids = tuple(workloads)
    if not rules:
        return [all_ids] * len(cases)
    case_terms = [_case_terms(case) for case in cases]
    workload_terms = {workload_id: _workload_terms(workload) for workload_id, workload in workloads.items()}
    case_keys = _all_keys(case_terms)
    workload_keys = _all_keys(workload_terms.values())

    excluded_by_case: list[set[str]] = [set() for _ in cases]
    for number, rule in enumerate(rules, start=1):
        wanted = _rule_terms(rule, case_keys | workload_keys)
        positions = [index for index, terms in enumerate(case_terms) if _matches(terms, wanted, case_keys)]
        workload_ids = {key for key in all_ids if _matches(workload_terms[key], wanted, workload_keys)}
        if not positions or not workload_ids:
            raise InputError(
                f"exclude rule {number} ({_rule_text(rule)}) matches nothing.",
                "Check its values, or remove it.",
            )
        for index in positions:
            excluded_by_case[index] |= workload_ids
    return [_without(all_ids, excluded) for excluded in excluded_by_case]


def _without(workload_ids: tuple[str, ...], excluded: set[str]) -> tuple[str, ...]:
    if not excluded:
        return workload_ids
    return tuple(key for key in workload_ids if key not in excluded)


def _case_terms(case: Case) -> _Terms:
    """Return the values by which a rule can match a case. For its model, those are path, name and label."""
    terms = _as_terms({"label": case.label, "model": case.model.source, **case_traits(case)})
    terms["model"].add(_normalized(case.model.name))
    terms["model"].add(_normalized(case.label))
    # GPU also means GPU.0 and GPU.1.
    device_kind, _, _ = case.device.partition(".")
    terms["device"].add(_normalized(device_kind))
    if case.speculation and case.speculation.draft:
        terms["draft_model"].add(_normalized(case.speculation.draft.source))
    if case.lora:
        terms["lora"].add(_normalized(case.lora.source))
    return terms


def _workload_terms(workload: Workload) -> _Terms:
    traits: Traits = {
        "prompt": workload.prompt.id,
        "input_tokens": workload.input_tokens,
        "mode": workload.mode,
    }
    return _as_terms(traits | workload_traits(workload))


def _as_terms(traits: Traits) -> _Terms:
    return {key: {_normalized(value)} for key, value in traits.items()}


def _rule_terms(rule: _Rule, known_keys: set[str]) -> _Terms:
    """Normalize a rule's keys and values. Refuse a key that is not known."""
    terms = {}
    for written_key, values in rule.items():
        key = _KEY_ALIASES.get(written_key, written_key.replace("-", "_"))
        if key not in known_keys:
            raise InputError(
                f'exclude has no key "{written_key}".',
                f'The nearest one is "{nearest_key(key, known_keys)}".',
            )
        terms[key] = {_normalized(value) for value in values}
    return terms


def _rule_text(rule: _Rule) -> str:
    conditions = []
    for key, values in rule.items():
        alternatives = "/".join(str(value) for value in values)
        conditions.append(f"{key} = {alternatives}")
    return ", ".join(conditions)


def _normalized(value: Scalar | None) -> str:
    text = str(value).lower()
    return _VALUE_SYNONYMS.get(text, text)


def _all_keys(all_terms: Iterable[_Terms]) -> set[str]:
    keys: set[str] = set()
    for terms in all_terms:
        keys.update(terms)
    return keys


def _matches(terms: _Terms, wanted: _Terms, keys: set[str]) -> bool:
    """Tell whether a case or a workload has a wanted value for each of a rule's keys that is among `keys`."""
    for key, wanted_values in wanted.items():
        if key in keys and wanted_values.isdisjoint(terms.get(key, ())):
            return False
    return True
