import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "dask_boost"
LAYERS = [
    "cli",
    "__init__",
    "estimators",
    "training prediction",
    "diagnostics",
    "matrix",
    "cluster",
    "events",
    "planning",
    "binning",
    "data",
    "views",
    "config _positional",
    "errors _internals _version",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_and_never_at_xgboost_dask():
    paths = list(PACKAGE.rglob("*.py"))
    assert paths
    for path in paths:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported(path):
            package, part, *_ = f"{name}.__init__".split(".")
            assert (package, part) != ("xgboost", "dask")
            assert not (package == "distributed" and own in ("binning", "planning")), path
            if package == "dask_boost" and part != own:
                assert DEPTHS[part] > DEPTHS[own], f"{path} imports {name}"
