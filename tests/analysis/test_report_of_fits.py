"""Reports of real fits: every view opens, and its parts agree with each other."""

import re

import pandas as pd
import pytest
from offers import survey
from pages import enter, number, rows
from worlds import SHORT_CHAINS, world

import bpfis
from bpfis.serving import reporting

QUICK = {"k": 4, "epochs": 5, "min_support": 5, "progress": False, "draws": 8}
pytestmark = [pytest.mark.slow, SHORT_CHAINS]
EVERY_ITEM = """() => data.users.flatMap((id, user) => (showUser(user),
  [...document.querySelectorAll("#recommendations details")].map((item) => ({
    user: id,
    reason: item.querySelector(".reason").textContent,
    sentence: item.querySelector(".parts").textContent,
    terms: [...item.querySelectorAll("tbody tr")].map((row) => [...row.cells].map((x) => x.textContent)),
  }))))"""  # noqa: E501


def check_explanations(page):
    """Of every item of every user. It returns the features and sets that they name."""
    while (more := page.locator("#shared .more[aria-expanded=false]")).count():
        more.first.click()
    population, named = {row[0]: row for row in rows(page, "#shared")}, set()
    for item in page.evaluate(EVERY_ITEM):
        *terms, (_, score) = ((row[0], number(row[-1])) for row in item["terms"])
        assert sum(amount for _, amount in terms) == pytest.approx(score, abs=1e-6)
        views = {
            name.removeprefix("their own view of "): x for name, x in terms if "view of" in name
        }
        named |= views.keys()
        parts = [
            (x, name)
            for name, x in terms[1:]
            if not re.search("smaller term|Rounding|rating scale", name)
        ]
        if min(parts)[0] < -max(0.1 * max(parts)[0], 0.005) - 0.001:
            assert min(parts)[1] in item["sentence"].partition("Lowered most by")[2]
        if favoured := re.search("favour (.*?)(; and it is on the rise)?”", item["reason"]):
            raised, _, lowered = item["sentence"].partition("Lowered most by")
            assert f"view of {favoured[1]} (+" in raised and f"of {favoured[1]} (" not in lowered
    assert named <= population.keys()
    assert all(re.match(r"[−+]?\d", population[name][2]) for name in named if "×" not in name)
    return named


@pytest.mark.parametrize(
    ("feedback", "settings", "view"),
    [
        ("ratings", {"groups": 2, "sweeps": 30}, "#rates"),
        ("ratings", {"order": 3, "sweeps": 30}, "#triples"),
        ("ratings", {"heredity": ["strong", "none"], "sweeps": 30}, "#prior-panels"),
        ("ratings", {"slab": "embedding", "sweeps": 30}, "#population-2"),
        ("clicks", {"sweeps": 30}, "#population-2"),
        ("implicit", {}, "#pairs"),
    ],
)
def test_each_kind_of_study_has_its_view_and_explains_by_its_own_figures(
    show, tmp_path, feedback, settings, view
):
    told = world(feedback)
    study = bpfis.run(pd.concat([told.train, told.test]), told.items, **QUICK | settings)
    study.save(tmp_path / "study")
    page = show(tmp_path / "study/report.html")
    assert page.is_visible(view) and rows(page, view)
    assert page.text_content("#verdict") == study.conclusion[0]
    assert page.locator("#conclusion li").all_text_contents() == study.conclusion[1:]
    assert ("Expected" in page.text_content("#features thead")) == (feedback == "implicit")
    assert ("a rating of" in page.text_content("#recommendations")) == (feedback == "ratings")
    assert {"war", "love"} <= check_explanations(page)
    if "order" in settings:
        assert rows(page, "#population-3")[0][0].count("×") == 2
    for user, found in list(study.discoveries.groupby("user"))[:3]:
        enter(page, "find", str(user))
        said = re.findall(r"(?:: |, |and )([^(,]+?)\*?†? \(", page.text_content("#found"))
        assert sorted(name.removeprefix("and ") for name in said) == sorted(found["feature"])


def test_a_sample_of_users_is_said_to_be_one(show, tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "USERS", 10)
    told = world()
    study = bpfis.run(told.train, told.items, sweeps=30, show_users=[23], **QUICK)
    study.save(tmp_path / "study")
    page = show(tmp_path / "study/report.html", "#user?user=22")
    assert page.text_content("#held").startswith("This report holds 11 of 24 users")
    assert page.text_content("#user-name") == "This report holds no user “22”."
    assert "of 11 users" in page.text_content("#conclusion")
    assert max(int(row[3]) for row in rows(page, "#population-1")) <= 11


def test_a_study_with_no_features_still_reports_its_lists(show, tmp_path):
    bpfis.run(world().train, sweeps=30, **QUICK).save(tmp_path / "study")
    page = show(tmp_path / "study/report.html")
    assert "the items have no features" in page.text_content("#verdict")
    assert not page.is_visible("#compare") and not page.is_visible("#population")
    assert page.locator("#recommendations details").count() == 10


def test_movielens_s_explanations_are_true_of_its_ratings(show, tmp_path, real_data):
    folder = real_data / "ml-latest-small"
    tables = (folder / "ratings.csv", folder / "movies.csv")
    study = bpfis.run(*tables, sweeps=60, draws=8, progress=False)
    study.save(tmp_path / "study")
    page = show(tmp_path / "study/report.html")
    assert len(check_explanations(page)) > 15
    ratings, films = pd.read_csv(tables[0]), pd.read_csv(tables[1], index_col="movieId")["title"]
    lists = pd.read_csv(tmp_path / "study/recommendations.csv")
    assert lists.merge(ratings, left_on=["user", "item"], right_on=["userId", "movieId"]).empty

    liked = ratings[ratings["rating"] >= 4].groupby("userId")["movieId"].agg(lambda x: {*films[x]})
    cited = lists["reason"].str.extract(r"^because you liked (.*?\(\d{4}\))")[0].dropna()
    assert len(cited) > 0.7 * len(lists)
    assert all(title in liked[lists["user"][row]] for row, title in cited.items())

    items = page.evaluate(EVERY_ITEM)
    lists["appeal"] = [
        next(number(x[-1]) for x in item["terms"] if "appeal" in x[0]) for item in items
    ]
    seen = ratings.groupby("movieId")["rating"].agg(["mean", "size"]).query("size >= 50")
    both = seen.join(lists.groupby("item")["appeal"].mean(), how="inner")
    assert both["appeal"].corr(both["mean"]) > 0.9
    assert (both.loc[both["mean"] > 4, "appeal"] > 0.2).all()


@pytest.mark.parametrize("items", [0, 12])
def test_choice_sets_show_their_attributes_and_only_a_log_has_lists(show, tmp_path, items):
    model = bpfis.Recommender(sweeps=40, progress=False)
    model.fit(survey(20, 8, items=items), choice_set="task").report(tmp_path / "sets.html")
    page = show(tmp_path / "sets.html")
    shown = {row[0]: row[-1] for row in rows(page, "#population-1")[:3]}
    for row in model.importance().itertuples():
        assert number(shown[row.attribute]) == pytest.approx(100 * row.importance, abs=0.51)
    assert page.is_visible("#recommendations details") == bool(items)
    assert "Attends" in page.text_content("#features thead")
    page.click("#help summary")
    assert page.is_visible("#help .offers") and not page.is_visible("#help .tastes")
