import re
import runpy
from pathlib import Path

import pytest
from worlds import SHORT_CHAINS

from bpfis.cli.entry import main


@pytest.mark.slow
def test_the_worked_example_runs_and_finds_the_planted_prior(capsys):
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_prior.py"))
    assert names["found"].table.set_index("prior")["log_density"].idxmax() == "off-on-on"
    printed = capsys.readouterr().out
    assert "r_hat" in printed
    error, spread = map(float, re.search(r"Saturating: (\S+), of (\S+)", printed).groups())
    assert error < 0.9 * spread
    assert len(names["claims"]) > 20 and names["claims"]["selected"].mean() > 0.8
    total = names["plays"].ratings.query("user == 0")["rating"].sum()
    assert float(names["draws"]["response"].sum(-1).mean()) == pytest.approx(total, rel=0.15)


@pytest.mark.slow
def test_the_planners_are_drawn(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["planners.py", "--out", str(tmp_path / "p.png")])
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "planners.py"))
    assert all(chosen.sum() >= 5 for chosen, _ in names["kinds"].values())
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_week_runs_on_real_data(real_data):
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "week.py"))
    assert len(names["hits"]) >= 5 and sum(names["hits"]) > 0
    assert names["best"]["known_user"].all()
    assert names["best"]["reason"].str.startswith("because you chose").all()
    assert names["neighbours"]["shared"].str.contains("Children|Adventure").sum() >= 3


@SHORT_CHAINS
@pytest.mark.slow
def test_the_tutorials_finding_beats_its_control(real_data, tmp_path, monkeypatch):
    picture = tmp_path / "genres.png"
    monkeypatch.setattr("sys.argv", ["genres.py", "--sweeps", "100", "--out", str(picture)])
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "genres.py"))
    checks = names["study"].metrics["checks"]
    real, shuffled = (sum(checks[name].values()) for name in ("discoveries", "control"))
    assert checks["supported"] and real > 100 and shuffled < real / 10
    assert checks["replication"]["low"] > 0.65
    assert {"Animation", "Horror"} <= set(names["table"].index[-5:])
    assert picture.read_bytes().startswith(b"\x89PNG")


@SHORT_CHAINS
@pytest.mark.slow
def test_the_tutorials_check_runs_whoever_is_drawn(real_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--dataset movielens --sweeps 24 --users 1 2 3 --quiet --out runs/first"
    assert main(["run", *flags.split()]) == 0
    page = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "effect[1, Horror]" in capsys.readouterr().out
