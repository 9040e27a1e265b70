"""Imports point one way: api → analysis → inference → model. data stands alone."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "model": set(),
    "inference": {"model"},
    "analysis": {"inference", "model", "data"},
    "data": set(),
}


def imports(folder):
    """Each (file, dotted name) that a folder imports, inside functions too."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path.name} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def layer(name):
    part = name.partition(".")[2].partition(".")[0]
    return part if part in MAY_IMPORT else "api"


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    ours = [(file, name) for file, name in imports(folder) if name.partition(".")[0] == "bpfis"]
    assert not [pair for pair in ours if layer(pair[1]) not in {folder, *MAY_IMPORT[folder]}]


@pytest.mark.parametrize("folder", ["model", "inference"])
def test_the_mathematics_knows_only_tensors(folder):
    tables = {"pandas", "pyarrow", "xarray", "arviz", "matplotlib"}
    assert not [pair for pair in imports(folder) if pair[1].partition(".")[0] in tables]


def test_no_module_imports_one_that_imports_it():
    graph = {}
    for folder in ("api", *MAY_IMPORT):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            name = ".".join(("bpfis", *parts[folder == "api" :])).removesuffix(".__init__")
            nodes = [
                n for n in ast.parse(path.read_text("utf-8")).body if isinstance(n, ast.ImportFrom)
            ]
            graph[name] = [
                (n.module, f"{n.module}.{alias.name}") for n in nodes for alias in n.names
            ]
    edges = {name: {b if b in graph else a for a, b in pairs} for name, pairs in graph.items()}
    assert "bpfis.recommender" in TopologicalSorter(edges).static_order()


def test_only_the_recommender_reaches_into_itself():
    folders = ("api", "analysis", "benchmarks", "examples")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    reaching = [
        path.name for path in paths if re.search(r"\._fit(ted)?\b", path.read_text("utf-8"))
    ]
    assert reaching == ["recommender.py"]


def test_packages_only_name_things():
    """But for the top one, which loads its names lazily."""
    for folder in ("api", *MAY_IMPORT):
        for path in set((ROOT / folder).rglob("__init__.py")) - {ROOT / "api/__init__.py"}:
            body = ast.parse(path.read_text("utf-8")).body
            assert not [x for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)], path


def test_no_two_classes_have_one_name():
    paths = [path for folder in ("api", *MAY_IMPORT) for path in (ROOT / folder).rglob("*.py")]
    names = [
        x for path in paths for x in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.M)
    ]
    assert not [name for name in set(names) if names.count(name) > 1]
