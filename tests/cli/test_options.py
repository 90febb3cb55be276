"""The declared options agree with the Plan, the axes and the command line."""

from types import UnionType
from typing import Union, get_args, get_origin

import pytest
from cyclopts import App

from ovbench.cli.option_group import option_group, parse_value, plan_values
from ovbench.schema.axes import CASE_AXES
from ovbench.schema.errors import InputError
from ovbench.schema.model import KIND_NAMES, LANGUAGE_KINDS
from ovbench.schema.options import ANY_KIND, OPTIONS, WITHOUT_FLAG, Option
from ovbench.schema.plan import Plan
from tests.release.commands import commands, option_groups

WITH_FLAG = {key: option for key, option in OPTIONS.items() if option not in WITHOUT_FLAG}


def holds_switches(annotation):
    """Whether a type is bool, an optional bool or a tuple of them."""
    if get_origin(annotation) in (tuple, Union, UnionType):
        return get_args(annotation)[0] is bool
    return annotation is bool


def test_each_field_of_the_plan_is_declared_and_nothing_else():
    assert OPTIONS.keys() == Plan.model_fields.keys()


@pytest.mark.parametrize("option", WITH_FLAG.values(), ids=WITH_FLAG)
def test_an_option_has_the_shape_of_its_field(option):
    field = Plan.model_fields[option.key]
    assert option.help
    assert option.is_keyed == isinstance(field.default, dict)
    assert (option.is_list or option.is_repeatable) == isinstance(field.default, tuple | dict)
    # These always take on or off, since leaving them out means neither.
    assert option.is_switch == (
        holds_switches(field.annotation) and option.key not in ("pinning", "thinking")
    )
    assert option.is_switch == (not option.metavar)


@pytest.mark.parametrize("option", WITH_FLAG.values(), ids=WITH_FLAG)
def test_an_option_that_asks_for_a_file_is_a_path(option):
    asks_for_a_file = not {"FILE", "DIR", "PATH", "MODEL"}.isdisjoint(option.metavar.split("|"))
    assert option.is_path == asks_for_a_file


def test_run_has_every_flag():
    groups = option_groups(dict(commands())["run"])
    shown = {option.names for group in groups.values() for option in group}
    assert {option.flags for option in WITH_FLAG.values()} <= shown


def test_the_kinds_are_those_of_models():
    assert tuple(KIND_NAMES) == ANY_KIND
    assert Option("new").kinds == LANGUAGE_KINDS


def test_of_the_axes_of_cases_only_the_prefix_cache_reaches_a_server():
    assert [axis.key for axis in CASE_AXES if not OPTIONS[axis.key].is_load_time] == ["prefix_cache"]


@pytest.mark.parametrize("metavar", ["", "N", "X,Y", "KEY=VALUE,..."])
def test_the_declaration_and_not_its_help_says_how_an_option_is_parsed(metavar):
    declared = (
        Option("place", metavar=metavar),
        Option("sizes", metavar=metavar, is_list=True),
        Option("fast", metavar=metavar, is_switch=True),
    )

    @option_group("Title", 0, declared)
    class Group: ...

    def command(*, group: Group | None = None):
        return plan_values(group)

    app = App(default_command=command, result_action="return_value", exit_on_error=False)
    assert app([]) == {}
    assert app(["--fast", "--place", "1,2", "--sizes", "1,2"]) == {
        "fast": True,
        "place": "1,2",
        "sizes": ["1", "2"],
    }


@pytest.mark.parametrize(
    ("key", "typed", "parsed"),
    [
        ("system", "Be brief, please.", "Be brief, please."),
        ("prompt", ["a,b", "c"], ["a,b", "c"]),
        ("device", "NPU,AUTO:GPU,CPU", ["NPU", "AUTO:GPU,CPU"]),
        ("set", ["A=1,x", "A=true"], {"A": [1, "x", True]}),
        ("template_var", ["a=1,2", "b=false"], {"a": "1,2", "b": False}),
    ],
)
def test_what_is_typed_is_split_as_declared(key, typed, parsed):
    assert parse_value(OPTIONS[key], typed) == parsed


def test_a_key_needs_a_value():
    with pytest.raises(InputError, match='--template-var "a" lacks a key or a value'):
        parse_value(OPTIONS["template_var"], ["a="])
