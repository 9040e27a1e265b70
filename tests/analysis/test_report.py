"""The report, read in a real browser where there is one (chromium on PATH, or BPFIS_CHROMIUM)."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from worlds import world

from bpfis.analysis import report
from bpfis.analysis.report.page import ReportData, feature_reach, write_report
from bpfis.data.errors import DataError
from bpfis.fitting.tables import fit_tables
from bpfis.serving.reporting import report_data
from bpfis.settings import Settings

CELL = ["probability", "effect", "rows", "matters"]
TAG, USER, TITLE = "<b>noir</b>", "<i>ann", "</script><!-- <b>Up</b> {{data}} & é"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def small(**changes) -> ReportData:
    inclusion = pd.DataFrame(
        [
            (7, "Drama", 0.91, 0.321, 1041, 0.88),
            (7, TAG, 0.97, -0.5, 30, 0.95),
            (7, "IMAX", 0.5, 0.1, 0, 0.3),
            (USER, "Drama", 0.8, -0.2, 20, 0.7),
            (USER, TAG, 0.04, -0.4, 15, 0.03),
            (USER, "IMAX", 0.4, 0.001, 12, 0.0),
        ],
        columns=["user", "feature", *CELL],
    )
    inclusion = inclusion.assign(lower=inclusion["effect"] - 0.1, upper=inclusion["effect"] + 0.1)
    inclusion["population"] = (inclusion["feature"] == "Drama") * 0.2
    inclusion["total"] = inclusion["population"] + inclusion["probability"] * inclusion["effect"]
    pairs = pd.DataFrame(
        [
            (USER, "Drama", "IMAX", 0.3, 0.01, 1, 0.0, np.nan),
            (7, TAG, "Drama", 0.89, -0.07, 9, 0.4, 0.55),
            (USER, "Drama", TAG, 0.45, 0.12, 8, 0.2, 0.6),
        ],
        columns=["user", "feature_a", "feature_b", *CELL, "coin"],
    )
    recommendations = pd.DataFrame(
        [(7, 11, None, 2, -0.25), (7, 10, TITLE, 1, 3.9), ("absent", 10, TITLE, 1, 1.0)],
        columns=["user", "item", "title", "rank", "score"],
    )
    explanations = pd.DataFrame(
        [
            (7, 10, "baseline", "baseline", np.nan, 3.5),
            (7, 10, "Drama", "feature", 0.91, 0.4304),
            (7, 10, TAG, "feature", 0.97, -0.0208),
            (7, 10, f"Drama × {TAG}", "pair", 0.89, -0.0096),
            (7, 11, "item", "item", np.nan, -0.25),
        ],
        columns=["user", "item", "term", "kind", "probability", "contribution"],
    ).assign(population=[np.nan, 0.2, 0, 0, np.nan])
    data = ReportData(
        title=TITLE,
        summary={"Test RMSE": "0.826"},
        health=[
            ("ok", "Training settled."),
            ("warning", "The chains <disagree>."),
            ("verdict", "Lists."),
        ],
        inclusion=inclusion,
        pairs=pairs,
        recommendations=recommendations,
        explanations=explanations,
        total_users=2,
    )
    return replace(data, **changes)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = os.environ.get("BPFIS_CHROMIUM") or shutil.which("chromium")
    if not chromium:
        pytest.skip("no chromium on PATH or in BPFIS_CHROMIUM")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open a report. Any console message, script error or request for more fails the test."""
    path = tmp_path / "report.html"
    page = browser.new_page(offline=True)
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda sent: sent.url == path.as_uri() or trouble.append(sent.url))

    def show(data):
        write_report(data, path)
        page.goto(path.as_uri())
        page.locator("main").wait_for()
        return page

    yield show
    page.close()
    assert not trouble


def rows(page, selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{selector} tbody tr").evaluate_all(script)


def enter(page, form, text):
    page.fill(f"#{form} input", text)
    page.keyboard.press("Enter")


def test_a_user_is_shown_with_values_and_literal_text(show):
    page = show(small())
    enter(page, "find", " 7 ")
    assert rows(page, "#features") == [
        [TAG, "97%", "−0.500−0.60 to −0.40", "0.000", "−0.485", "30", "95%"],
        ["Drama", "91%", "+0.321+0.22 to +0.42", "+0.200", "+0.492", "1,041", "88%"],
        ["IMAX", "50%", "+0.1000.00 to +0.20", "0.000", "+0.050", "0", "no evidence"],
    ]
    assert rows(page, "#pairs") == [[f"{TAG} × Drama", "89%", "55%", "−0.070", "9", "40%"]]
    assert page.locator("#recommendations .title").all_text_contents() == [f"1. {TITLE}", "2. 11"]
    assert rows(page, "#recommendations details[open]") == [
        ["the starting score", "", "", "", "+3.500"],
        ["Drama", "91%", "+0.200", "+0.230", "+0.430"],
        [TAG, "97%", "0.000", "−0.021", "−0.021"],
        [f"Drama × {TAG}", "89%", "0.000", "−0.010", "−0.010"],
        ["Rounding", "", "", "", "+0.001"],
        ["Score", "", "", "", "3.900"],
    ]
    assert page.title() == page.text_content("h1") == TITLE
    assert page.text_content("#held") == "This report holds every user (2)."
    assert page.text_content("#health .warning") == "⚠ Warning. The chains <disagree>."
    assert page.text_content("#alert a") == "1 warning about this fit"
    assert page.text_content("#health li:last-child") == "What can be relied on: Lists."
    assert rows(page, "#reach")[0] == ["Drama", "+0.200", "+0.066", "+0.266", "2", "0", "2", "100%"]
    assert page.text_content("#reach-lead").startswith(
        "For everyone, scores are raised most by Drama"
    )
    assert page.text_content("details[open] .lead") == "Raised most by Drama (+0.43)."
    heads = page.locator("#user thead th + th").all_text_contents()
    assert set(heads) <= set(page.locator(".help dt").all_text_contents())
    assert not page.is_visible("#groups")
    assert not page.is_visible("#priors")


def test_the_keyboard_alone_is_enough(show):
    page = show(small())
    keys = page.keyboard

    def tab_to(selector):
        for _ in range(40):
            keys.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to("#find input")
    keys.type("<I>ANN\n")
    assert page.text_content("#user-name") == f"User {USER}"
    tab_to("#next")
    keys.press("Enter")
    assert page.text_content("#user-name") == "User 7"
    tab_to("#recommendations details:not([open]) summary")
    keys.press("Enter")
    assert rows(page, "#recommendations details[open]")[-1] == ["Score", "", "", "", "−0.250"]
    tab_to("#compared [aria-label='Remove user 7']")
    keys.press("Enter")
    assert page.locator("#panels caption").all_text_contents() == [
        f"User {USER}",
        f"User {USER}: effects",
    ]
    keys.type("8\n")
    assert page.text_content("#add output") == "This report holds no user “8”."
    keys.press("Backspace")
    keys.type("7\n")
    tab_to("#picker summary")
    keys.press("Enter")
    tab_to("#choices input")
    keys.press("Space")
    assert rows(page, "#panels [aria-label='User 7']") == [
        [TAG, "97% 30", "no evidence"],
        ["IMAX", "no evidence", "no evidence"],
    ]


def test_optional_parts_fit_a_narrow_window(show):
    base = small()
    curves = pd.DataFrame({"epoch": [1, 2], "elbo": [-2, -1.5], "validation": [0.8, 0.9]})
    curves.attrs.update(metric="RMSE", best_epoch=np.int64(1))
    strong = (base.inclusion, base.pairs.assign(probability=0.12, coin=np.nan))
    page = show(
        small(
            inclusion=base.inclusion.assign(expected=24.5).astype({"feature": "category"}),
            triples=base.pairs.assign(feature_c="IMAX"),
            curves=curves,
            group_rates=pd.DataFrame(
                {"group": [0, 1], "feature": TAG, "rate": [0.9, 0.2], "users": 1}
            ),
            membership=pd.DataFrame({"user": 7, "group": [0, 1], "probability": [0.25, 0.75]}),
            priors={"weak": (base.inclusion, base.pairs), "strong": strong},
            comparison=pd.DataFrame({"RMSE": [0.8261, np.nan]}, index=["weak", "strong"]),
            total_users=5000,
            held="those with the most rows",
        )
    )
    page.set_viewport_size({"width": 360, "height": 700})
    enter(page, "find", "7")
    assert page.text_content("#held").endswith("holds 2 of 5,000 users: those with the most rows.")
    assert rows(page, "#features")[2][-3:] == ["0", "24.5", "30%"]
    assert rows(page, "#triples")[0][0] == f"{TAG} × Drama × IMAX"
    assert page.text_content("#membership") == "Belongs to group 1 (75%), group 0 (25%)."
    assert rows(page, "#rates") == [[TAG, "90%", "20%"]]
    assert rows(page, "#comparison") == [["weak", "0.8261"], ["strong", ""]]
    assert "89% 9" in rows(page, "[aria-label='User 7, weak']")[0]
    assert "12% 9" in rows(page, "[aria-label='User 7, strong']")[0]
    assert "Kept: epoch 1, at 0.800." in page.text_content("#curves")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (
        page.eval_on_selector(
            "#features .scroll", "table => (table.scrollLeft = 999, table.scrollLeft)"
        )
        > 0
    )
    assert page.locator("#features tbody th").first.bounding_box()["x"] >= 0


def test_what_is_left_out_is_said_and_sums_still_add_up(show, monkeypatch):
    monkeypatch.setattr(report.page, "MAX_PAIRS", 2)
    monkeypatch.setattr(report.page, "MAX_TERMS", 2)
    base = small()
    page = show(small(explanations=pd.concat([base.explanations, base.explanations[-1:]])))
    enter(page, "find", USER)
    assert [row[0] for row in rows(page, "#pairs")] == [f"Drama × {TAG}"]
    assert "leaves out this user's 1 weakest pair." in page.text_content("#pairs")
    assert "left out" in page.text_content("#compare .key")
    enter(page, "find", "7")
    assert [(row[0], row[-1]) for row in rows(page, "#recommendations details[open]")] == [
        ("the starting score", "+3.500"),
        ("Drama", "+0.430"),
        ("2 smaller terms", "−0.030"),
        ("Score", "3.900"),
    ]


def test_compared_features_follow_the_users_until_some_are_picked(show):
    cells = [
        (user, f"f{n}", 0.9, 0.3, 50, float(n // 7 == user)) for user in range(4) for n in range(28)
    ]
    inclusion = pd.DataFrame(cells, columns=["user", "feature", *CELL]).assign(
        population=0, total=0
    )
    page = show(small(inclusion=inclusion, pairs=small().pairs[:0]))

    def compare_only(user):
        while page.locator("#compared button").count():
            page.locator("#compared button").first.click()
        enter(page, "add", str(user))
        return [row[0] for row in rows(page, f"#panels [aria-label='User {user}']")]

    assert compare_only(3) == [f"f{n}" for n in range(21, 28)]
    assert "No pair of these features matters" in page.text_content("#panels")
    page.click("#picker summary")
    page.uncheck("#choices input >> nth=27")
    assert compare_only(0) == [f"f{n}" for n in range(21, 27)]
    page.click("#follow")
    assert compare_only(1) == [f"f{n}" for n in range(7, 14)]


def test_a_view_survives_a_reload_and_can_be_linked_to(show):
    page = show(small())
    enter(page, "find", USER)
    page.click("#compared [aria-label='Remove user 7']")
    page.click("#picker summary")
    page.uncheck("#choices input >> nth=0")
    page.click("nav [href='#population']")
    page.wait_for_url("**/report.html#population?*")
    link, before = page.url, rows(page, "#panels")
    page.goto("about:blank")
    page.goto(link)
    page.locator("main").wait_for()
    assert page.text_content("#user-name") == f"User {USER}"
    assert rows(page, "#panels") == before and before[0] == [TAG, "4% 15", "no evidence"]
    assert page.evaluate("scrollY") > 0


@pytest.mark.filterwarnings("ignore:.*chains disagree")
@pytest.mark.parametrize(
    ("feedback", "settings", "view"),
    [
        ("ratings", {"groups": 2}, "#rates"),
        ("ratings", {"order": 3}, "#triples"),
        ("implicit", {}, "#pairs"),
    ],
)
@pytest.mark.slow
def test_the_reports_of_real_fits(show, feedback, settings, view):
    told = world(feedback)
    page = show(
        report_data(
            fit_tables(Settings(k=4, epochs=3, min_support=5, **settings), told.train, told.items)
        )
    )
    assert rows(page, view)
    assert ("Expected" in page.text_content("#features thead")) == (feedback == "implicit")
    *terms, score = (
        float(row[-1].replace("−", "-")) for row in rows(page, "#recommendations details[open]")
    )
    assert sum(terms) == pytest.approx(score, abs=1e-6)
    told = page.text_content("#recommendations details[open]")
    assert ("Listed because they rated" in told) == (feedback == "ratings")


def test_empty_tables_still_open(show):
    base = small()
    empty = {name: getattr(base, name)[:0] for name in ("pairs", "recommendations", "explanations")}
    page = show(small(inclusion=base.inclusion[2:3], total_users=1, health=[], **empty))
    assert page.text_content("#recommendations") == "None for this user."
    assert "IMAX" in page.text_content("#reach-unknown")


def test_reach_counts_only_users_with_evidence():
    users = np.arange(40)
    features = {
        "all": (0.9, 30),
        "half": (np.where(users % 2, 0.9, 0.1), 30),
        "none": (np.where(users < 20, 0.1, 0.9), np.where(users < 20, 30, 2)),
        "rare": (0.9, np.where(users < 2, 30, 0)),
    }
    inclusion = pd.concat(
        pd.DataFrame({"user": users, "feature": name, "matters": matters, "rows": rows})
        for name, (matters, rows) in features.items()
    ).assign(probability=0.9, effect=-0.3, population=0.1, total=lambda t: 0.1 - 0.3 * t["matters"])
    reach = feature_reach(inclusion).set_index("feature")
    assert reach["down"].to_dict() == {"all": 40, "half": 20, "none": 0, "rare": 2}
    assert reach.index[~reach["known"]].tolist() == ["rare"]
    assert reach.loc["half", ["users", "up", "raises", "lowers"]].tolist() == [40, 0, 20, 20]


def test_a_report_of_movielens_size_is_under_ten_megabytes(tmp_path):
    """Random values compress worse than a fit's do."""
    random = np.random.default_rng(0)

    def selections(each, **keys):
        n = 610 * each
        frame = pd.DataFrame({"user": np.repeat(np.arange(610), each), **keys})
        chances = {name: random.random(n) for name in ("probability", "matters", "coin")}
        return frame.assign(effect=random.normal(0, 0.3, n), rows=random.poisson(20, n), **chances)

    inclusion = selections(70, feature=np.tile(np.arange(70), 610))
    a, b = random.integers(70, size=(2, 610 * 250))
    pairs = selections(250, feature_a=a, feature_b=b)
    ranked = selections(10, item=random.permutation(6100), rank=np.tile(np.arange(1, 11), 610))
    ranked = ranked.assign(title="A film's long title " + ranked["item"].astype(str), score=4.0)
    terms = ranked.loc[ranked.index.repeat(15)].assign(kind="pair")
    terms["term"] = [f"a feature × feature {i}" for i in random.integers(10_000, size=len(terms))]
    terms[["contribution", "population"]] = random.normal(0, 0.2, (len(terms), 2))
    inclusion[["lower", "upper", "population", "total"]] = random.normal(
        0, 0.3, (len(inclusion), 4)
    )
    priors = dict.fromkeys("abc", (inclusion, pairs))
    data = small(inclusion=inclusion, pairs=pairs, recommendations=ranked, explanations=terms)
    write_report(replace(data, priors=priors), tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 10_000_000


def test_a_refused_report_leaves_the_old_file(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(DataError, match="'Fine' is not a level"):
        write_report(small(health=[("Fine", "ok")]), path)
    with pytest.raises(DataError, match="unknown feature 'War'"):
        write_report(small(pairs=small().pairs.assign(feature_b="War")), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
