"""Strategies that damage good input, and the one thing that a parser may do about it."""

import contextlib
import copy
import types
import typing

from hypothesis import settings
from hypothesis import strategies as st
from pydantic import BaseModel

from ovbench.schema.errors import InputError

ODD_NUMBERS = [
    0,
    1,
    -1,
    2,
    7,
    2**31,
    2**63,
    10**400,
    0.5,
    -0.5,
    5e-324,
    1e-9,
    1e308,
    float("inf"),
    float("nan"),
]
ODD_TEXTS = [
    "",
    " ",
    "a",
    "A=B",
    "0",
    "-1",
    "none",
    "你好",
    "\x00",
    "\x1b[2J",
    "\ud800",
    "²",
    "٣",
    "a/../b",
    "{}",
]
odd_values = st.recursive(
    st.sampled_from([None, True, False, *ODD_NUMBERS, *ODD_TEXTS]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["", "a", "id"]), inner, max_size=2)
    ),
    max_leaves=3,
)
_GONE = object()


def examples(share):
    """So many times the profile's number, so that `--hypothesis-profile long` lengthens every test."""
    return settings(max_examples=round(share * settings().max_examples))


@contextlib.contextmanager
def may_be_refused(kind=InputError):
    try:
        yield
    except kind as error:
        assert error.cause  # noqa: PT017
        assert error.fix or kind is not InputError  # noqa: PT017


def typed(*parts, most=6):
    """Text that is made of a grammar's own parts, and of a few that are foreign to every grammar."""
    odd = ["1", "0", "-", ".", ",", " ", "=", "e999", "nan", "9" * 5000, "²", "٣", "\udc80", "\n"]
    return st.lists(st.sampled_from([*parts, *odd]), max_size=most).map("".join)


@st.composite
def spliced(draw, good, parts):
    """Text or bytes with a few stretches dropped, doubled or replaced."""
    chance = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        start = chance.randrange(len(good) + 1)
        stop = start + draw(st.sampled_from([0, 1, 2, 8, 100, len(good)]))
        good = good[:start] + draw(st.sampled_from([good[:0], good[start:stop] * 2, *parts])) + good[stop:]
    return good


@st.composite
def altered(draw, good):
    """A JSON value with one or two of its parts gone or replaced."""
    root, chance = [copy.deepcopy(good)], draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 2))):
        holder, key = chance.choice(list(_places(root)))
        holder[key] = value = draw(st.just(_GONE) | st.sampled_from(ODD_NUMBERS) | odd_values)
        if value is _GONE:
            del holder[key]
            root = root or [None]
    return root[0]


def _places(holder):
    # The first items stand for a long list.
    for key in list(holder) if isinstance(holder, dict) else range(len(holder))[:12]:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def instances(kind, leaves):
    """Any value of one of our stored types, with `leaves` by type or field name. Tuples are pairs."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    inner = [instances(one, leaves) for one in arguments if origin is not typing.Literal and one is not ...]
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin in (typing.Union, types.UnionType):
        return st.one_of(inner)
    if origin is dict:
        return st.dictionaries(*inner, max_size=2)
    if origin is tuple:
        return st.lists(*inner, min_size=2, max_size=2).map(tuple) if ... in arguments else st.tuples(*inner)
    if issubclass(kind, BaseModel):
        fields = {
            name: leaves[name] if name in leaves else instances(field.annotation, leaves)
            for name, field in kind.model_fields.items()
        }
        return st.builds(kind, **fields)
    return leaves.get(kind) if kind in leaves else st.from_type(kind)
