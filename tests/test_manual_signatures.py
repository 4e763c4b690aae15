"""Every call and signature that the manual shows in its text is one that the code accepts."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest

import replica
import replica.jax
from replica import xla_client

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = "reference.md", "operations.md"
PREFIXES = {
    "replica": replica,
    "client": replica.Client,
    "b": replica.Builder,
    "data": replica.Dataset,
}
# Where a page's bare names are looked up, before `replica` and the client.
SCOPES = {
    "numpy.md": [replica, replica.random, replica.nn],
    "jax.md": [replica.jax],
    "builder.md": [replica.Builder],
    "xla_client.md": [xla_client, xla_client.LocalComputation, xla_client.ComputationBuilder],
}


def real_signature(page, dotted):
    first, *rest = dotted.split(".")
    scopes = [*SCOPES.get(page, []), replica, replica.Client]
    scopes, names = (
        ([PREFIXES[first]], rest) if rest and first in PREFIXES else (scopes, [first, *rest])
    )
    for scope in scopes:
        if function := functools.reduce(lambda x, name: getattr(x, name, None), names, scope):
            parameters = list(inspect.signature(function).parameters.values())
            is_method = inspect.isclass(scope) and inspect.isfunction(function)
            is_method |= bool(parameters) and parameters[0].name == "self"
            return inspect.Signature(parameters[is_method:])
    return None


def check(arguments, real):
    """It is a signature if it can be one and its defaults are the code's. Else it is a call."""
    try:
        shown = ast.parse(f"def f({arguments}): pass").body[0].args
    except SyntaxError:
        shown = None
    if shown and is_signature(shown, real):
        # What stands before any `*` can be passed by position, and what has a default by name.
        positional, rest = [a.arg for a in shown.args], [a.arg for a in shown.kwonlyargs]
        bound = real.bind(*positional, **dict.fromkeys(rest)).arguments
        for name in positional[len(positional) - len(shown.defaults) :]:
            assert bound.get(name) == name, f"{name} is in another place"
    else:
        call = ast.parse(f"f({arguments})").body[0].value
        real.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


def is_signature(shown, real):
    defaults = [
        *zip(shown.args[::-1], shown.defaults[::-1]),
        *zip(shown.kwonlyargs, shown.kw_defaults),
    ]
    return all(
        default is None
        or (
            a.arg in real.parameters
            and ast.unparse(default) == repr(real.parameters[a.arg].default)
        )
        for a, default in defaults
    )


def shown_calls():
    for page in sorted(DOCS.glob("*.md")):
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for name, arguments in re.findall(r"`([\w.]+)\(([^`]+)\)`", text):
            is_whole = "..." not in arguments and not re.match(r"[^(]*\)", arguments)
            if (
                page.name not in GENERATED
                and is_whole
                and (real := real_signature(page.name, name))
            ):
                yield pytest.param(arguments, real, id=f"{page.name}: {name}({arguments})")


@pytest.mark.parametrize(("arguments", "real"), list(shown_calls()))
def test_the_code_accepts_what_the_manual_shows(arguments, real):
    check(arguments, real)


@pytest.mark.parametrize(
    "arguments", ["x, axis=0, tiled=False", "x, tiled=False", "x, *, axis=1", "x, size=2", "axis=1"]
)
def test_a_signature_that_differs_from_the_code_is_noticed(arguments):
    with pytest.raises((TypeError, AssertionError, SyntaxError)):
        check(arguments, inspect.signature(lambda x, axis=0, *, tiled=False: None))
