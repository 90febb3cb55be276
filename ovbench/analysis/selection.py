"""The option --where: keep only the rows that meet conditions such as mode=fixed or threads>4."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.rows import Row, is_number
from ovbench.schema.axes import case_traits
from ovbench.schema.errors import InputError
from ovbench.schema.plan import nearest_key
from ovbench.schema.text import excerpt, listed

_CONDITION = re.compile(r"\s*([\w-]+)\s*(!=|<=|>=|==?|<|>)(.*)", re.DOTALL)
_ORDER_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_VALUES_LISTED = 8
_LONGEST_VALUE_LISTED = 40


def checked_key(option: str, key: str, rows: Iterable[Row]) -> str:
    """Return the row key that the user means, who may spell it like an option: input-tokens.

    Raise an InputError that names `option` if no row has that key, or it holds only lists or dicts.
    """
    known = set()
    for row in rows:
        for name in row.keys:
            if not isinstance(row.get(name), dict | list):
                known.add(name)
    if key in known:
        return key
    underscored = key.replace("-", "_")
    if underscored in known:
        return underscored
    hint = ""
    if how_to_get := metric_of(underscored).how_to_get:
        hint = f"{how_to_get} "
    elif known:
        hint = f"The nearest one is {nearest_key(key, known)}. "
    raise InputError(f'{option}: no row has a key "{excerpt(key)}".', f"{hint}summary.csv has every key.")


def select(analysed: Analysed, conditions: Sequence[str]) -> Analysed:
    """Return the result with only the rows that meet every condition, and their trials and findings.

    A condition does not remove rows of a kind that lacks its key: mode=fixed keeps the rows of quality.
    """
    if not conditions:
        return analysed
    rows = analysed.all_rows
    for condition in conditions:
        rows = _rows_meeting(condition, rows)
    narrowed = _only_rows(analysed, {row.id for row in rows})
    return replace(narrowed, selection=tuple(conditions))


def _rows_meeting(condition: str, rows: Sequence[Row]) -> list[Row]:
    """Return the rows that meet a condition, and those of the kinds that do not have its key.

    Raise an InputError if the condition cannot be parsed, or if no row that has the key meets it.
    """
    match = _CONDITION.fullmatch(condition)
    if not match:
        raise InputError(
            f'--where "{excerpt(condition)}" is not a condition.',
            "Write KEY=VALUE, KEY=A,B, KEY!=VALUE or KEY<NUMBER, such as mode=fixed.",
        )
    typed_key, relation, wanted = match.groups()
    key = checked_key("--where", typed_key, rows)
    holds = _value_test(relation, wanted.strip())
    concerned_kinds = _kinds_with_key(key, rows)
    values = [row.get(key) for row in rows if row.kind in concerned_kinds]
    if not any(holds(value) for value in values):
        spellings = [excerpt(_spelled(value), _LONGEST_VALUE_LISTED) for value in values]
        listing = listed(dict.fromkeys(spellings), _MOST_VALUES_LISTED)
        raise InputError(f'--where "{excerpt(condition)}" leaves no row.', f"The rows have {key}: {listing}.")
    return [row for row in rows if row.kind not in concerned_kinds or holds(row.get(key))]


def _kinds_with_key(key: str, rows: Sequence[Row]) -> set[str]:
    """Return the kinds of row, such as "speed" or "quality", that a condition on this key concerns."""
    is_case_setting = any(key in row.case.properties or key in case_traits(row.case) for row in rows)
    if is_case_setting:
        # Every row is of a case, and so has its settings, even where they are not set.
        return {row.kind for row in rows}
    return {row.kind for row in rows if key in row.values}


def _value_test(relation: str, wanted: str) -> Callable[[Any], bool]:
    """Make a function that tells whether a row's value stands in this relation to what the user typed."""
    if relation in _ORDER_RELATIONS:
        try:
            bound = float(wanted)
        except ValueError:
            raise InputError(
                f'--where: {relation} compares with a number, and "{excerpt(wanted)}" is none.',
                "For text, use = or !=.",
            ) from None
        compare = _ORDER_RELATIONS[relation]
        return lambda value: is_number(value) and compare(value, bound)
    # The whole text is a choice too, since a label may hold a comma of its own.
    choices = {choice.strip().casefold() for choice in (wanted, *wanted.split(","))}

    def is_chosen(value: object) -> bool:
        if isinstance(value, bool) and ("on" if value else "off") in choices:
            return True
        return _spelled(value).casefold() in choices

    if relation == "!=":
        return lambda value: not is_chosen(value)
    return is_chosen


def _spelled(value: object) -> str:
    """Return a row's value as a user would type it: null for None, and 4 for 4.0."""
    if value is None:
        return "null"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _only_rows(analysed: Analysed, row_ids: set[str]) -> Analysed:
    """Copy a result, and those it was merged from, with only these rows and their trials and findings."""
    findings = []
    for finding in analysed.findings:
        kept_ids = tuple(row_id for row_id in finding.rows if row_id in row_ids)
        # A finding without rows is about the whole result.
        if kept_ids or not finding.rows:
            findings.append(finding.model_copy(update={"rows": kept_ids}))
    narrowed = replace(
        analysed,
        rows=[row for row in analysed.rows if row.id in row_ids],
        other_rows=[row for row in analysed.other_rows if row.id in row_ids],
        findings=findings,
        merged={name: _only_rows(result, row_ids) for name, result in analysed.merged.items()},
    )
    trial_ids: set[int] = set()
    for row in narrowed.all_rows:
        trial_ids.update(id(trial) for trial in row.trials)
    trials = tuple(trial for trial in analysed.trials if id(trial) in trial_ids)
    return replace(narrowed, trials=trials)
