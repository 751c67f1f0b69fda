"""Every public name is in the API reference, and its docstring gives its arguments."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import labkit

REFERENCE = (Path(__file__).parents[1] / "docs/reference/api.md").read_text(encoding="utf-8")
LISTED = re.findall(r"^\.\. auto\w+:: ([\w.]+)", REFERENCE, re.MULTILINE)
TOP_LEVEL = [f"labkit.{name}" for name in labkit.__all__]
PUBLIC = TOP_LEVEL + [f"labkit.suites.{name}" for name in labkit.suites.__all__]
# Users never construct these, so their constructors' arguments are not documented.
RETURNED = [name for name in LISTED if name not in PUBLIC]


def members(class_name):
    """The public methods and properties, with the inherited ones."""
    for name, member in inspect.getmembers(pkgutil.resolve_name(class_name)):
        is_public = not name.startswith("_") or name == "__call__"
        if is_public and (inspect.isfunction(member) or isinstance(member, property)):
            yield f"{class_name}.{name}"


CLASSES = [name for name in PUBLIC + RETURNED if inspect.isclass(pkgutil.resolve_name(name))]
MEMBERS = [member for name in CLASSES for member in members(name)]
CALLABLES = [name for name in PUBLIC + MEMBERS if callable(pkgutil.resolve_name(name))]


def entries(documented, section):
    """The names that a section of a Google-style docstring describes, in order."""
    docstring = inspect.cleandoc(documented.__doc__ or "")
    body = re.search(rf"^{section}:\n((?:    .*\n|\n)*)", docstring + "\n", re.MULTILINE)
    return re.findall(r"^    \*{0,2}(\w+): \S", body[1], re.MULTILINE) if body else []


def test_the_reference_lists_every_public_name_once():
    assert [name for name in PUBLIC if LISTED.count(name) != 1] == []


def test_the_reference_lists_no_function_that_is_not_public():
    assert [name for name in RETURNED if name not in CLASSES] == []


def test_every_public_name_has_a_docstring():
    names = PUBLIC + RETURNED + MEMBERS
    assert [name for name in names if not pkgutil.resolve_name(name).__doc__] == []


def test_every_top_level_name_has_an_example():
    assert [name for name in TOP_LEVEL if ">>> " not in pkgutil.resolve_name(name).__doc__] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_gives_exactly_the_arguments_of_its_signature(name):
    documented = pkgutil.resolve_name(name)
    parameters = [each for each in inspect.signature(documented).parameters if each != "self"]
    assert entries(documented, "Args") == parameters


def test_a_returned_dataclass_describes_every_public_field():
    for name in RETURNED:
        returned = pkgutil.resolve_name(name)
        if fields := getattr(returned, "__dataclass_fields__", None):
            public = {field for field in fields if not field.startswith("_")}
            assert set(entries(returned, "Attributes")) == public, name
