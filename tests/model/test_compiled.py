import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bpfis.model.compiled

LOOP = "from bpfis.model.compiled import compiled\n{}\n@compiled\ndef {}():\n    return {}\n"


@pytest.mark.slow
def test_a_loop_is_compiled_again_when_one_that_it_calls_changes(tmp_path):
    for name in ("model", "inference"):
        (tmp_path / "bpfis" / name).mkdir(parents=True)
        (tmp_path / "bpfis" / name / "__init__.py").touch()
    (tmp_path / "bpfis/__init__.py").touch()
    shutil.copy(Path(bpfis.model.compiled.__file__), tmp_path / "bpfis/model")
    inner, outer = (tmp_path / f"bpfis/inference/{name}.py" for name in ("inner", "outer"))
    outer.write_text(LOOP.format("from bpfis.inference.inner import inner", "outer", "inner()"))
    code = "from bpfis.inference.outer import outer; print(outer(), len(outer.stats.cache_hits))"
    said = []
    for value in (1, 1, 22):
        inner.write_text(LOOP.format("", "inner", value))
        said.append(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split())
    assert said == [[b"1", b"0"], [b"1", b"1"], [b"22", b"0"]]
