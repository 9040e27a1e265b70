"""A whole study of the user's own tables, and the checks of its claims."""

import html
import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from worlds import SHORT_CHAINS, shared_fit, world

import bpfis
from bpfis.cli import main
from bpfis.data.encoding import Rows
from bpfis.fitting.tables import fit_job, job_for
from bpfis.settings import Settings
from bpfis.studies import material
from bpfis.studies.replication import replicated, share_agreeing

QUICK = {"k": 4, "epochs": 5, "sweeps": 40, "min_support": 5, "draws": 8, "progress": False}
FLAGS = ["--k", "4", "--epochs", "5", "--min-support", "5", "--draws", "8", "--quiet"]
NAMES = {"user": "resp", "item": "thing", "response": "opinion"}
pytestmark = [pytest.mark.slow, SHORT_CHAINS]


def survey(feedback="ratings"):
    """The small world, under column names that nothing would guess."""
    told, names = world(feedback), NAMES | {"rating": "opinion", "click": "opinion"}
    return pd.concat([told.train, told.test]).rename(columns=names), told.items.rename(
        columns=names
    )


@cache
def studied():
    return bpfis.run(*survey(), heredity=["weak", "strong"], control=True, **NAMES, **QUICK)


def test_true_tastes_replicate_beat_their_control_and_hold_under_both_priors():
    study = studied()
    checks, found = study.metrics["checks"], study.discoveries
    planted = found["feature"] == np.where(found["user"] % 2, "love", "war")
    assert planted.sum() >= 22 and found.loc[planted, "agrees"].mean() > 0.9
    assert checks["supported"] and study.conclusion[0].startswith("This run supports personal")
    agreed = checks["replication"]
    assert (agreed["agree"], agreed["judged"]) == (found["agrees"].sum(), found["agrees"].count())
    assert 0.4 < agreed["chance"] < 0.6 < agreed["low"] < agreed["share"] <= agreed["high"]
    assert sum(checks["control"].values()) <= 3
    assert found.loc[planted, "under_every_prior"].mean() > 0.9
    assert [line.partition(":")[0] for line in study.conclusion[1:]] == [
        "Discoveries",
        "Replication",
        "Control",
        "Sensitivity",
    ]
    strong = study.comparison.models["strong"].discoveries()[["user", "feature"]]
    singles = found[found["order"] == 1]
    assert singles["under_every_prior"].sum() == len(singles.merge(strong))
    assert repr(study).startswith("\n".join(study.conclusion))


def test_the_population_tells_shared_tastes_from_personal_ones_and_from_none():
    whom = studied().population.set_index("feature")["matters_to"]
    assert {whom["song"], whom["dogs"]} <= {"everyone", "both"}
    assert {whom["war"], whom["love"]} <= {"some", "both"}
    assert whom["space"] in ("nobody", "unclear")


def test_saved_files_agree_and_lists_hold_nothing_that_a_user_has_had(tmp_path):
    studied().save(tmp_path, formats=["pdf", "svg"])
    assert (tmp_path / "case_study.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (tmp_path / "priors.svg").read_text() and not [*tmp_path.glob("*.png")]
    assert json.loads((tmp_path / "metrics.json").read_text()) == studied().metrics
    assert len(pd.read_csv(tmp_path / "discoveries.csv")) == len(studied().discoveries)
    lists, rows = pd.read_csv(tmp_path / "recommendations.csv"), survey()[0]
    assert len(lists) == 240
    assert lists.merge(rows, left_on=["user", "item"], right_on=["resp", "thing"]).empty
    assert bpfis.load(tmp_path / "model.bpfis").predict(rows)["mean"].corr(rows["opinion"]) > 0.9
    with pytest.raises(bpfis.DataError, match="is not empty"):
        studied().save(tmp_path)
    with pytest.raises(ValueError, match="'gif' is not a format"):
        studied().save(tmp_path, formats="gif", overwrite=True)
    assert (tmp_path / "case_study.pdf").exists()


def test_a_notebook_shows_the_conclusion_and_the_figure_and_text_stays_text():
    rows, items = survey()
    items = items.assign(tags=[[f"<b>{tag}" for tag in tags] for tags in items["tags"]])
    study = bpfis.run(rows, items, **NAMES, **QUICK)
    page = study._repr_html_()
    assert html.escape(study.conclusion[0]) in page and "data:image/png" in page
    assert "&lt;b&gt;war" in page and "<b>war" not in page


def test_a_run_without_tastes_says_first_that_it_supports_no_claims():
    rows, items = survey()
    rows["opinion"] = np.random.default_rng(0).normal(size=len(rows))
    study = bpfis.run(rows, items, **NAMES, **QUICK)
    assert repr(study).startswith("This run supports no personal claims: no user clearly differs")
    assert not study.metrics["checks"]["supported"] and study.discoveries.empty


def test_tastes_that_held_out_rows_contradict_are_not_supported():
    rows, items = survey()
    held = material.of_tables(rows, items, None, Settings(), **NAMES).unlisted
    flipped = pd.MultiIndex.from_frame(rows[["resp", "thing"]]).isin(pd.MultiIndex.from_frame(held))
    rows.loc[flipped, "opinion"] = 6 - rows["opinion"]
    study = bpfis.run(rows, items, **NAMES, **QUICK)
    assert len(study.discoveries) > 15 and study.metrics["checks"]["replication"]["share"] < 0.3
    assert "supports no personal claims: held-out rows do not show" in study.conclusion[0]


@pytest.mark.parametrize("feedback", ["ratings", "clicks", "implicit"])
def test_claims_made_at_random_agree_as_often_as_chance_says(feedback):
    """Nobody has a taste, but features and pairs have effects for all, and users have biases."""
    random, users, items = np.random.default_rng(0), 400, 150
    has = random.random((items, 4)) < 0.35
    score = has @ [1.5, -1, 0.5, 0] + has[:, 0] * has[:, 1] + random.normal(0, 0.3, items)
    keen = random.gumbel(size=(users, items)) + score * (feedback == "implicit")
    item = np.argsort(-keen)[:, : 8 if feedback == "implicit" else 60].ravel()
    user = np.arange(users).repeat(len(item) // users)
    rows, score = (
        pd.DataFrame({"user": user, "item": item}),
        score[item] + random.normal(size=users)[user],
    )
    if feedback == "ratings":
        rows["rating"] = score - random.exponential(size=len(rows))
    elif feedback == "clicks":
        rows["click"] = 1 * (score + random.logistic(size=len(rows)) > 1.5)
    table = pd.DataFrame(has, columns=list("abcd")).rename_axis("item")
    settings = Settings(k=2, epochs=1, refine=None, history=False)
    given = material.of_tables(rows, table, None, settings)
    fit = fit_job(settings, job_for(settings, given.data))
    for members in ((0,), (1,), (0, 1)):
        for effect in (1, -1):
            claims = pd.DataFrame({"user": range(users), "members": [members] * users})
            judged = replicated(fit, given.data.rows, given.held_out, claims.assign(effect=effect))
            found = share_agreeing(claims.join(judged))
            assert found["judged"] > 200 and abs(found["share"] - found["chance"]) < 0.09


def test_a_claim_that_held_out_rows_cannot_judge_is_not_counted():
    fit = shared_fit()._fit
    train = fit.encoding.held_out(world().train)
    war = fit.feature_codes(["war"]).item()
    has = fit.posterior.design.item_gated.dense[:, war].numpy() > 0
    item = np.concatenate(
        [np.flatnonzero(has)[:3], np.flatnonzero(has)[:1], np.flatnonzero(~has)[:1]]
    )
    held = Rows(np.array([0, 0, 0, 1, 1]), item, np.array([9, 9, 9, 20, -20.0]), train.context[:5])
    claims = pd.DataFrame({"user": [0, 1, 2], "members": [(war,)] * 3, "effect": 1.0})
    judged = replicated(fit, train, held, claims)
    np.testing.assert_array_equal(judged["agrees"], [np.nan, 1, np.nan])
    assert judged["chance"][1] == pytest.approx(0.5, abs=0.1)


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(2, 5))
def test_the_interval_is_wilson_s_and_a_user_s_copies_do_not_narrow_it(agrees, copies):
    judged = pd.DataFrame({"user": range(len(agrees)), "agrees": agrees, "chance": 0.5})
    expected = binomtest(sum(agrees), len(agrees)).proportion_ci(method="wilson")
    found = share_agreeing(judged)
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-4)
    if 0 < sum(agrees) < len(agrees):
        copied = share_agreeing(pd.concat([judged] * copies))
        assert (copied["low"], copied["high"]) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_user_s_tags_on_their_held_out_items_are_left_out():
    rows = world().train
    tags = rows[["user", "item"]].assign(tag="by " + rows["user"].astype(str))
    given = material.of_tables(rows, tags, None, Settings())
    encoding, held = given.data.encoding, given.unlisted
    names = pd.Index(encoding.features["name"])

    def tagged(pairs):
        feature = names.get_indexer("by " + pairs["user"].astype(str))
        return encoding.item_features[encoding.item_codes(pairs["item"]), feature]

    assert not tagged(held).any()
    assert np.count_nonzero(tagged(rows)) == len(rows) - len(held)


def test_compare_reads_both_tables_by_the_keywords_of_fit():
    rows, items = survey()
    rows.iloc[::7, 2], rows.iloc[1::50, 2] = -99, np.nan
    asked = {name: x for name, x in QUICK.items() if name != "draws"} | {"sweeps": 10}
    asked |= {"unrated": [-99], "skip_missing": True, "heredity": ["weak", "strong"]}
    found = bpfis.compare(rows[:900], rows[900:], items, **NAMES, **asked)
    test = rows[900:].query("opinion > -99")
    expected = found.models["weak"].log_density(test).mean()
    assert found.table["log_density"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("feedback", "flags", "metric"),
    [
        ("ratings", ["--response-column", "opinion", "--sweeps", "20"], "rmse"),
        ("clicks", ["--response-column", "opinion", "--sweeps", "20"], "auc"),
        ("implicit", [], "full_ndcg@10"),
    ],
)
def test_the_command_studies_a_file_under_several_priors(
    tmp_path, monkeypatch, capsys, feedback, flags, metric
):
    monkeypatch.chdir(tmp_path)
    rows, items = survey(feedback)
    rows.to_csv("my survey.csv", sep=";", index=False, header=False)
    items.assign(tags=items["tags"].str.join("|")).to_csv("things.csv", index=False)
    world().users.to_csv("people.csv", index=False)
    tables = ["my survey.csv", "--items", "things.csv", "--users", "people.csv", "3", "4"]
    flags = [*flags, "--columns", ",".join(rows), "--user-column", "resp", "--item-column", "thing"]
    asked = ["--heredity", "weak", "none", "--control", "--formats", "svg"]
    assert main(["run", *tables, *flags, *asked, *FLAGS]) == 0
    (out,) = (tmp_path / "runs").iterdir()
    record, printed = json.loads((out / "metrics.json").read_text()), capsys.readouterr().out
    assert out.name.startswith("my survey-") and record["data"]["name"] == "my survey.csv"
    assert printed.startswith("\n".join(record["conclusion"])) and "Control: " in printed
    better = record["test"][metric] > record["baseline"][metric]
    assert better == (metric != "rmse") and f"{record['test'][metric]:.4f}" in printed
    assert {path.stem for path in out.glob("*.svg")} == {
        "case_study",
        "inclusion",
        "priors",
        "training",
    }
    assert "town" in set(bpfis.load(out / "model.bpfis").features["column"])
    assert (out / "posterior.nc").exists() and len(pd.read_csv(out / "comparison.csv")) == 2


def test_a_pair_s_effect_for_everyone_is_its_slope_in_the_scores_beside_the_features():
    model, told = shared_fit(), world()
    has = told.items["tags"].str.join("|").str.get_dummies().loc[told.train["item"]]
    scores = model.scores("stranger", told.train["item"])[0]
    pairs = model._fit.selections().with_whole_effects(model.pair_inclusion(0), 2)
    totals = model._fit.selections().totals
    place = np.searchsorted(totals.rows.item, model._fit.encoding.item_codes(told.train["item"]))
    draws = totals.scores[place, totals.drawn] * model._fit.labels.spread
    assert len(pairs) == 10
    for pair in pairs.itertuples():
        x = np.column_stack([has[pair.feature_a] * has[pair.feature_b], has, np.ones(len(has))])
        # A stranger's vector is nearly the average user's.
        assert pair.population == pytest.approx(np.linalg.lstsq(x, scores)[0][0], abs=1e-2)
        # The error if each item's residual were drawn again, with the spread of them all.
        by_item = pd.Series(np.linalg.pinv(x)[0]).groupby(has.index.to_numpy()).sum()
        spread = (scores - x @ np.linalg.lstsq(x, scores)[0]).std()
        half = 1.645 * spread * np.linalg.norm(by_item)
        drawn = np.std(np.linalg.pinv(x)[0] @ draws, ddof=1)  # and the posterior's own
        wanted = np.hypot(half, 1.645 * drawn)
        assert pair.population_upper - pair.population == pytest.approx(wanted, rel=0.05)
