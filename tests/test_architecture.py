"""Imports point one way: api → analysis → inference → model. data stands alone."""

import ast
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
