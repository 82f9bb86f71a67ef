"""The direction of imports, which `docs/architecture.md` describes."""

import ast
import functools
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "dask_boost"
LAYERS = [
    "_cli",
    "__init__",
    "_evaluation _validation",
    "estimators _stored",
    "_prediction",
    "_client",
    "_steps",
    "_table",
    "_session",
    "_scheduler",
    "_worker",
    "_collective",
    "_protocol",
    "_planning",
    "_binning _input",
    "_model",
    "_blocks",
    "_views",
    "_files _internals _positional",
    "errors _config _fault_points _version",
    "_libraries _xgboost_version",
]
"""A module may import those of its own entry, and those of the lines below."""
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
PURE = ("_binning", "_blocks", "_model", "_planning")
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
OUTSIDE_INTERNALS = [module for module in MODULES if not module.startswith("_internals.")]


@functools.cache
def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text())))


@functools.cache
def own_names():
    """What the package defines or assigns to, outside ``_internals``."""
    nodes = [node for module in OUTSIDE_INTERNALS for node in nodes_of(module)]
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    return {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    } | {getattr(node, "attr", getattr(node, "id", "")) for node in stored}


def imported_by(module):
    for node in nodes_of(module):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def entry_of(name):
    return max((entry for entry in DEPTHS if f"{name}.".startswith(f"{entry}.")), key=len)


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_down(module):
    own = entry_of(module)
    for name in imported_by(module):
        package, _, rest = name.partition(".")
        assert not f"{name}.".startswith("xgboost.dask.")
        assert not (package == "distributed" and own in PURE), name
        if package == "dask_boost" and (other := entry_of(rest or "__init__")) != own:
            assert DEPTHS[other] > DEPTHS[own], name


DOCUMENTED = {"_current_frames", "_replace"}
"""Names of the standard library that only look private."""
UNDOCUMENTED = {
    *("asyncio_loop", "add_callback", "handlers", "http_application", "memory_manager", "rpc"),
    *("stream_comms", "unrunnable", "queued", "waiters", "executing", "expr", "evict"),
}
"""Attributes of Dask's objects that look public, but are not in its documentation."""


@pytest.mark.parametrize("module", OUTSIDE_INTERNALS)
def test_other_libraries_private_parts_are_used_only_in_internals(module):
    for name in imported_by(module):
        package, *parts = name.split(".")
        assert package == "dask_boost" or not any(part.startswith("_") for part in parts), name
    used = {node.attr for node in nodes_of(module) if isinstance(node, ast.Attribute)}
    assert not used & UNDOCUMENTED
    assert {name for name in used if re.match("_[^_]", name)} <= own_names() | DOCUMENTED


def test_only_the_modules_that_pickles_name_look_public():
    public = {m for m in MODULES if not any(part.startswith("_") for part in m.split("."))}
    assert public == {"errors", "estimators.api"}
