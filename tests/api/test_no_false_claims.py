"""Experiments, shared effects and reasons: what is said of a user must be so."""

import numpy as np
import pandas as pd
import pytest
from worlds import world

import bpfis

pytestmark = pytest.mark.slow

TRIALS = {"user": "subject", "item": "trial", "response": "stay"}


def experiment(people=30, spread=2.0, seed=0):
    """Two factors. Everyone has a large interaction, and every other person one of their own."""
    random = np.random.default_rng(seed)
    subject, trial = (x.ravel() for x in np.indices((people, 240)))
    a, b = random.integers(2, size=(2, len(subject)))
    own = spread * np.resize([1.5, 0, -1.5, 0], people)[subject]
    score = (a - 0.5) * (own / 2 - 1 + (b - 0.5) * (2.5 + own))
    stay = 1 * (score + random.logistic(size=len(score)) > 0)
    return pd.DataFrame({"subject": subject, "trial": trial, "a": a, "b": b, "stay": stay})


def claims(model):
    return len(model.discoveries()) + len(model.discoveries(order=2))


@pytest.mark.parametrize("people", [10, 45])
def test_real_trials_with_people_shuffled_give_no_discovery(real_data, people):
    rows = pd.read_csv(real_data / "two-step/trials.csv")
    rows = rows[rows["subject"].isin(rows["subject"].unique()[:people])]
    for seed in range(6):
        dealt = np.random.default_rng(seed).permutation(rows["subject"].to_numpy())
        table = rows.assign(subject=dealt, rare=1 - rows["common"])
        model = bpfis.Recommender(seed=seed, progress=False)
        assert not claims(model.fit(table, **TRIALS, context=["reward", "rare"]))


@pytest.mark.parametrize("refine", ["auto", None])
def test_what_everyone_shares_is_the_population_s(refine):
    for seed in range(4):
        model = bpfis.Recommender(seed=seed, refine=refine, progress=False)
        model.fit(experiment(8, spread=0, seed=seed), **TRIALS, context=["a", "b"])
        assert not claims(model)


@pytest.mark.parametrize("refine", ["auto", None])
def test_pairs_are_judged_and_bounded_beside_the_population_s(refine):
    rows = experiment()
    study = bpfis.run(rows, **TRIALS, context=["a", "b"], refine=refine, progress=False)
    pairs = study.discoveries.query("order == 2")
    assert (pairs["effect"] < 0).sum() >= 4 and pairs["agrees"].mean() > 0.85
    (row,) = study.population.query("order == 2").itertuples()
    # Trials alone give an error of 0.11, and a 90% interval of 0.36.
    assert row.population_lower < 2.5 < row.population_upper
    assert row.population_upper - row.population_lower > 0.36


@pytest.mark.parametrize("named", [None, ["a", "b"]])
def test_items_that_are_conditions_leave_personal_effects_to_the_selections(named):
    rows = experiment().eval("trial = 2 * a + b").rename(columns={"subject": "user"})
    study = bpfis.run(rows, item="trial", response="stay", context=named, progress=False)
    differ = set(study.discoveries["user"])
    assert len(differ) >= 10 and sum(user % 2 for user in differ) <= 1
    assert study.conclusion[0].startswith("This run supports personal claims")
    assert study.model.settings["k"] == 0


def test_a_triple_matters_to_everyone_only_beyond_its_pairs_and_on_enough_rows():
    random = np.random.default_rng(0)
    has = random.random((300, 7)) < [0.4] * 6 + [0]
    has[0] = [1, 0, 1, 0, 0, 0, 1]  # the only item with a, c and g
    has[1:40, 6] = ~has[1:40, 0]
    user, item = np.arange(60).repeat(80), random.integers(1, 300, 4800)
    item[[0, 80, 160]] = 0
    rating = 2.0 * has[item, :2].all(1) + 2.0 * has[item, 3:6].all(1) + 5 * (item == 0)
    rows = pd.DataFrame({"user": user, "item": item, "rating": rating + random.normal(size=4800)})
    tags = [np.array([*"abcdefg"])[row].tolist() for row in has]
    items = pd.DataFrame({"item": range(300), "tag": tags})
    study = bpfis.run(rows.round(2), items, order=3, refine=None, progress=False)
    shared = study.population.query("order == 3 and matters_to in ('everyone', 'both')")
    assert shared["feature"].str.replace("tag=", "").tolist() == ["d × e × f"]
    assert shared["population"].item() == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize("feedback", ["ratings", "implicit"])
def test_a_reason_favours_only_what_the_table_bears_out(feedback):
    told = world(feedback)
    rows = told.train[(told.train["user"] % 3 > 0) | (told.train["item"] < 12)]  # some have few
    model = bpfis.Recommender(min_support=5, progress=False).fit(rows, told.items)
    lists = model.recommend(k=30, reasons=True, rank_by="score")
    named = lists.assign(feature=lists["reason"].str.extract(r"favour (\w+)")[0]).dropna()
    cells = named.merge(model.inclusion(), on=["user", "feature"])
    assert len(cells) == len(named) > 20
    assert cells.eval("rows > 0 and matters > 0.5 and effect > 0 and total > 0").all()


def test_a_reason_names_the_largest_of_the_terms_that_the_report_shows():
    from bpfis.serving.reporting import report_data

    told = world("implicit")
    items = told.items.assign(
        title="film " + told.items["item"].astype(str),
        year=lambda x: "y" + (x["item"] % 30).astype(str),
    )
    report = report_data(bpfis.Recommender(progress=False).fit(told.train, items)._fit)
    terms = report.explanations.query("term.str.startswith('chose')").sort_values("contribution")
    largest = terms.groupby(["user", "item"])["term"].last().rename("largest")
    lists = report.recommendations.join(largest, on=["user", "item"])
    named = lists["reason"].str.extract(r"(chose film \d+)")[0].dropna()
    assert len(named) > 100 and (named == lists["largest"][named.index]).all()


def test_the_case_study_shows_no_pair_that_held_out_rows_contradict(monkeypatch):
    from bpfis.studies import checks

    def against_pairs(fit, train, held, claims, judge=checks.replicated):
        found = judge(fit, train, held, claims)
        return found.assign(agrees=found["agrees"].where(claims["order"] == 1, 0.0))

    given = experiment(), TRIALS | {"context": ["a", "b"], "refine": None, "progress": False}
    users, features = bpfis.run(given[0], **given[1])._found.report.opening
    assert sorted(features) == ["a", "b"]
    monkeypatch.setattr(checks, "replicated", against_pairs)
    study = bpfis.run(given[0], **given[1], show_users=users)
    report = study._found.report
    assert len(report.opening[1]) == 1 and "which held-out rows contradict" in str(study)
    assert report.pairs["contradicted"].sum() == (study.discoveries["order"] == 2).sum() > 0


def test_chains_that_disagree_support_no_claim():
    with pytest.warns(UserWarning):
        study = bpfis.run(experiment(), **TRIALS, context=["a", "b"], sweeps=8, progress=False)
    assert "no personal claims: the sampler's chains disagree on" in study.conclusion[0]
