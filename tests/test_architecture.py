"""Imports point one way, from the command line down to the model and the data."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["api", "studies", "storage", "serving", "fitting", "analysis", "ranking", "inference"]
FOLDERS += ["model", "data"]
# Each part of the package may import those after it, and data is for those that hold tables.
LAYERS = ["cli", "running", "recommender", "studies", "planted", "storage", "serving", "fitting"]
LAYERS += ["analysis", "isolation", "settings", "data", "ranking", "inference", "model"]


def imports(folder):
    """Each (file, dotted name) that a folder imports, inside functions too."""
    paths = sorted((ROOT / folder).rglob("*.py")) if folder in FOLDERS else []
    paths = paths or sorted([*ROOT.glob(f"api/{folder}.py"), *ROOT.glob(f"api/{folder}/*.py")])
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path.name} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed = ["data"] if layer == "data" else LAYERS[LAYERS.index(layer) :]
    ours = [(file, name.split(".")) for file, name in imports(layer) if name.startswith("bpfis.")]
    assert not [(file, parts) for file, parts in ours if parts[1] not in allowed]


def test_every_part_has_a_layer():
    parts = {path.stem for path in (ROOT / "api").iterdir() if path.stem[0] != "_"} - {"py"}
    assert parts | set(FOLDERS[1:]) == set(LAYERS)


@pytest.mark.parametrize("folder", [name for name in FOLDERS if name != "inference"])
def test_only_inference_knows_a_sampler(folder):
    assert not [pair for pair in imports(folder) if pair[1].startswith("bpfis.inference.mcmc")]


@pytest.mark.parametrize("folder", ["model", "inference", "ranking"])
def test_the_mathematics_knows_only_tensors(folder):
    tables = {"pandas", "pyarrow", "xarray", "arviz", "matplotlib"}
    assert not [pair for pair in imports(folder) if pair[1].partition(".")[0] in tables]


def test_no_module_imports_one_that_imports_it():
    graph = {}
    for folder in FOLDERS:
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
    folders = (*FOLDERS, "benchmarks", "examples")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    reaching = [
        path.name for path in paths if re.search(r"\._fit(ted)?\b", path.read_text("utf-8"))
    ]
    assert reaching == ["recommender.py"]


def test_packages_only_name_things():
    """But for the top one, which loads its names lazily."""
    for folder in FOLDERS:
        for path in set((ROOT / folder).rglob("__init__.py")) - {ROOT / "api/__init__.py"}:
            body = ast.parse(path.read_text("utf-8")).body
            assert not [x for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)], path


def test_no_two_classes_have_one_name():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    names = [
        x for path in paths for x in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.M)
    ]
    assert not [name for name in set(names) if names.count(name) > 1]


def test_few_files_ask_what_kind_of_feedback_they_have():
    """Others leave that to the kind's own objects: its `Feedback`, `Likelihood` and `Kind`."""
    asks = r"(feedback|likelihood|kind)\.(responds|graded|in_sets|trials|repeats|chooses)\b"
    asks += r"|feedback (==|is) (?!None|enc)|\[\S*feedback\.name\]"
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    asking = [path for path in paths if re.search(asks, path.read_text("utf-8"))]
    assert len(asking) <= 15
    above = {path.name for path in asking if {"serving", "studies", "cli"} & {*path.parts[-3:]}}
    assert above == {"table.py"}
