"""Imports point down or sideways, and never in a circle."""

import ast
import graphlib
import re

import pytest
from helpers import ROOT

import labkit

LAYERS = [
    {path.stem for path in (ROOT / "labkit").glob("[a-z]*.py")},
    {"timing", "profiles", "memory"},
    {"results", "ops"},
    {"bench", "vae"},
    {"suites"},
    {"ui", "reports", "hosts"},
    {"cli", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
NOTEBOOK_STACK = {"IPython", "ipywidgets", "nbconvert", "nbformat", "papermill", "plotly"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "labkit").rglob("*.py")
    if path.name != "__init__.py"
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_layers():
    for module in MODULES:
        home = module.split(".")[1]
        used = {name.split(".")[1] for name in imports(module) if name.startswith("labkit.")}
        assert all(LEVEL[name] <= LEVEL[home] for name in used), module
        if home in ("bench", "results", "timing", "profiles", "memory"):
            assert not used & {"vae", "ops"}, module
        if home not in ("ui", "reports"):
            assert not NOTEBOOK_STACK & {name.split(".")[0] for name in imports(module)}, module


def test_plans_and_the_interpreter_know_no_family_and_no_direction():
    for module, path in MODULES.items():
        if module.startswith(("labkit.vae.plan.", "labkit.vae.run.")):
            assert not any(name.startswith("labkit.vae.families") for name in imports(module))
            assert not re.search(r"(?i)\b(wan|qwen|flux|sd)\b|encod|decod", path.read_text()), (
                module
            )


def test_no_circles():
    graph = {module: set(imports(module)) & set(MODULES) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_modules_that_users_files_name_start_with_an_underscore():
    private = {module for module in MODULES if "._" in module} - {"labkit.__main__"}
    # Pickled VAEs hold the first path, and installed ComfyUI loaders the second.
    assert private == {"labkit.hosts._accelerate", "labkit.hosts.comfyui._nodes"}


def test_the_public_names():
    assert all(getattr(labkit, name) for name in labkit.__all__)
    with pytest.raises(AttributeError):
        labkit.Engine  # noqa: B018
