"""--where: a result with only some of its rows."""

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

Test = Callable[[Row], bool]

_CONDITION = re.compile(r"\s*([\w-]+)\s*(!=|<=|>=|==?|<|>)(.*)", re.DOTALL)
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_VALUES_LISTED = 8


def checked_key(option: str, key: str, rows: Iterable[Row]) -> str:
    """The row key that the user means, who may spell it as an option: input-tokens."""
    known = {name for row in rows for name in row.keys if not isinstance(row.get(name), dict | list)}
    for spelling in (key, key.replace("-", "_")):
        if spelling in known:
            return spelling
    hint = f"The nearest one is {nearest_key(key, known)}. " if known else ""
    if how_to_get := metric_of(key.replace("-", "_")).how_to_get:
        hint = f"{how_to_get} "
    raise InputError(f'{option}: no row has a key "{excerpt(key)}".', f"{hint}summary.csv has every key.")


def select(analysed: Analysed, conditions: Sequence[str]) -> Analysed:
    """The rows that meet every condition. One about a key that a kind of row lacks does not concern it."""
    if not conditions:
        return analysed
    rows = analysed.all_rows
    for condition in conditions:
        rows = list(filter(_test(condition, rows), rows))
    return replace(_narrowed(analysed, {row.id for row in rows}), selection=tuple(conditions))


def _test(condition: str, rows: Sequence[Row]) -> Test:
    if not (parts := _CONDITION.fullmatch(condition)):
        raise InputError(
            f'--where "{excerpt(condition)}" is not a condition.',
            "Write KEY=VALUE, KEY=A,B, KEY!=VALUE or KEY<NUMBER, such as mode=fixed.",
        )
    key, relation, wanted = checked_key("--where", parts[1], rows), parts[2], parts[3].strip()
    holds = _comparison(relation, wanted)
    concerned = {row.kind for row in rows if key in row.values}
    if any(key in row.case.properties or key in case_traits(row.case) for row in rows):
        # Every row is of a case, and so has its settings, even where they are not set.
        concerned = {row.kind for row in rows}
    values = [row.get(key) for row in rows if row.kind in concerned]
    if not any(map(holds, values)):
        seen = listed(dict.fromkeys(excerpt(_spelled(value), 40) for value in values), _MOST_VALUES_LISTED)
        raise InputError(f'--where "{excerpt(condition)}" leaves no row.', f"The rows have {key}: {seen}.")
    return lambda row: row.kind not in concerned or holds(row.get(key))


def _comparison(relation: str, wanted: str) -> Callable[[Any], bool]:
    if relation in _ORDER:
        try:
            bound = float(wanted)
        except ValueError:
            raise InputError(
                f'--where: {relation} compares with a number, and "{excerpt(wanted)}" is none.',
                "For text, use = or !=.",
            ) from None
        return lambda value: is_number(value) and _ORDER[relation](value, bound)
    # A label may hold a comma of its own.
    choices = {choice.strip().casefold() for choice in (wanted, *wanted.split(","))}
    return lambda value: (_spelled(value).casefold() in choices) != (relation == "!=")


def _spelled(value: object) -> str:
    if value is None:
        return "null"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _narrowed(analysed: Analysed, ids: set[str]) -> Analysed:
    results = {name: _narrowed(result, ids) for name, result in analysed.merged.items()}
    narrowed = replace(
        analysed,
        rows=[row for row in analysed.rows if row.id in ids],
        other_rows=[row for row in analysed.other_rows if row.id in ids],
        findings=[
            finding.model_copy(update={"rows": tuple(own for own in finding.rows if own in ids)})
            for finding in analysed.findings
            if not finding.rows or ids.intersection(finding.rows)
        ],
        merged=results,
    )
    kept = {id(trial) for row in narrowed.all_rows for trial in row.trials}
    return replace(narrowed, trials=tuple(trial for trial in analysed.trials if id(trial) in kept))
