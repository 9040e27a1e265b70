"""The page of a report, from tables made by hand."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from pages import enter, rows

from bpfis.analysis import report
from bpfis.analysis.report.page import ReportData, write_report
from bpfis.analysis.tables.population import matters_to
from bpfis.data.errors import DataError

pytestmark = pytest.mark.slow

CELL = ["probability", "effect", "rows", "matters"]
TAG, USER, TITLE = "<b>noir</b>", "<i>ann", "</script><!-- <b>Up</b> {{data}} & é"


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
    )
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
        population=pd.concat(
            matters_to(table, 0.1).assign(order=n) for n, table in enumerate([inclusion, pairs], 1)
        ),
        recommendations=recommendations,
        explanations=explanations,
        total_users=2,
    )
    return replace(data, **changes)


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
        ["the average score", "", "+3.500"],
        ["their own view of Drama", "91%", "+0.430"],
        [f"their own view of {TAG}", "97%", "−0.021"],
        [f"their own view of Drama × {TAG}", "89%", "−0.010"],
        ["Rounding", "", "+0.001"],
        ["Score", "", "3.900"],
    ]
    assert page.title() == page.text_content("h1") == TITLE
    assert page.text_content("#held") == "This report holds every user (2)."
    assert page.text_content("#health .warning") == "⚠ Warning. The chains <disagree>."
    assert page.text_content("#alert a") == "1 warning about this fit"
    assert page.text_content("#health li:first-child") == "What can be relied on: Lists."
    assert rows(page, "#population-1")[0] == ["Drama", "everyone; some differ", "+0.200", "2", "2"]
    assert page.locator("#population-1 dd").all_text_contents() == [
        "Drama (+0.20)",
        f"Drama (2 of 2 users), {TAG} (1 of 2 users)",
        "IMAX",
        "None",
    ]
    assert page.text_content("#found") == f"Discoveries: {TAG} (−0.50) and Drama (+0.32)."
    lead = "Raised most by their own view of Drama (+0.43)."
    assert page.text_content("details[open] .lead") == lead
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
    tab_to("#find input")
    keys.type("<I>ANN\n")
    assert page.text_content("#user-name") == f"User {USER}"
    tab_to("#next")
    keys.press("Enter")
    assert page.text_content("#user-name") == "User 7"
    tab_to("#recommendations details:not([open]) summary")
    keys.press("Enter")
    assert rows(page, "#recommendations details[open]")[-1] == ["Score", "", "−0.250"]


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
        ("the average score", "+3.500"),
        ("their own view of Drama", "+0.430"),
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


def test_a_reload_returns_to_what_was_on_screen_and_not_to_the_last_click(show):
    page = show(small())
    page.set_viewport_size({"width": 1280, "height": 300})
    page.click("nav [href='#population']")
    enter(page, "find", "7")
    page.click("#help summary")
    page.click("#recommendations details:not([open]) summary")
    page.evaluate("document.querySelector('#pairs').scrollIntoView()")
    top = page.locator("#pairs").bounding_box()["y"]
    page.wait_for_function(
        "() => place()[0] === 'user' && location.hash.endsWith(+place()[1].toFixed(5))"
    )
    page.reload()
    page.locator("main").wait_for()
    assert page.locator("#pairs").bounding_box()["y"] == pytest.approx(top, abs=2)
    assert page.locator("#recommendations details[open]").count() == 2
    assert page.is_visible("#help dl.tastes")


def test_a_link_to_an_unknown_user_says_so_and_shows_nobody_else(show):
    page = show(small(), "#user?user=%3Cb%3E99&compare=7&compare=98")
    assert page.text_content("#absent") == "This report holds no user “98”."
    page.reload()
    page.locator("main").wait_for()
    assert page.text_content("#user-name") == "This report holds no user “<b>99”."
    assert not page.is_visible("#features") and not page.is_visible("#recommendations")
    assert page.locator("#compared button").all_text_contents() == ["7 ✕"]
    enter(page, "find", "7")
    assert page.text_content("#user-name") == "User 7" and page.is_visible("#features")


def test_well_supported_features_come_before_likelier_ones_on_a_row_or_two(show):
    cells = [
        ("one", 0.7, 1),
        ("few", 0.3, 5),
        ("many", 0.02, 40),
        ("telling", 0.9, 6),
        ("no", 0.8, 0),
    ]
    inclusion = pd.DataFrame(cells, columns=["feature", "matters", "rows"])
    inclusion = inclusion.assign(user=7, probability=0.9, effect=0.3, population=0, total=0)
    page = show(small(inclusion=inclusion, pairs=small().pairs[:0]))
    assert [row[0] for row in rows(page, "#features")] == ["telling", "many", "few", "one", "no"]


@pytest.mark.parametrize("more", [{}, {"rows": 522, "expected": 99.4}])
@pytest.mark.parametrize(("width", "lines"), [(390, 3), (1280, 1)])
def test_the_heatmaps_are_in_sight_and_no_figure_is_clipped(show, width, lines, more):
    names = ["Adventure", "Animation", "Documentary", "Sci-Fi", "Thriller", "1990s", "a long tag"]
    inclusion = pd.DataFrame(product(range(3), names), columns=["user", "feature"]).assign(
        probability=1.0,
        effect=-0.55,
        rows=1522,
        matters=1.0,
        converged=False,
        population=0,
        total=0,
    )
    conclusion = [
        "This run supports personal claims: held-out rows bear them out.",
        *["A check. " * 20] * 4,
    ]
    inclusion = inclusion.assign(lower=-0.75, upper=-0.35, **more)
    page = show(small())
    page.set_viewport_size({"width": width, "height": 844})
    page = show(small(inclusion=inclusion, pairs=small().pairs[:0], conclusion=conclusion))
    boxes = [one.bounding_box() for one in page.locator("#panels .heat:not(.effects)").all()]
    assert len(boxes) == 3 and len({round(box["y"]) for box in boxes}) == lines
    assert boxes[0]["y"] + boxes[0]["height"] / 2 < 844
    assert page.locator("#verdict").bounding_box()["y"] < 200
    clipped = "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.textContent)"
    assert not page.locator("html, .scroll, .heat tbody td").evaluate_all(clipped)
    assert page.locator("#features tbody td:last-child").first.is_visible()


def test_empty_tables_still_open(show):
    base = small()
    empty = {name: getattr(base, name)[:0] for name in ("pairs", "recommendations", "explanations")}
    page = show(small(inclusion=base.inclusion[2:3], total_users=1, health=[], **empty))
    assert page.text_content("#recommendations") == "None for this user."
    assert "IMAX" in page.text_content("#population-1")


def test_whom_a_feature_matters_to_goes_by_users_with_evidence_and_by_the_interval():
    users = np.arange(40)
    features = {  # matters, rows, the effect for everyone, and the half-width of its interval
        "shared": (0.1, 30, -0.3, 0.1),
        "shared and own": (0.95, 30, 0.3, 0.1),
        "half": (np.where(users % 2, 0.9, 0.1), 30, 0, 0.1),
        "likely on two": (np.where(users < 20, 0.1, 0.7), np.where(users < 20, 30, 2), 0, 0.1),
        "found on five": (np.where(users < 1, 0.99, 0.1), np.where(users < 1, 5, 30), 0, 0.1),
        "none": (0.1, 30, 0.05, 0.01),
        "one even chance": (np.where(users < 1, 0.55, 0.1), 30, 0.05, 0.01),
        "rare": (0.1, np.where(users < 2, 30, 0), 0, 0.1),
        "wide": (0.1, 30, 0.3, 0.6),
    }
    table = pd.concat(
        pd.DataFrame({"user": users, "feature": name, "matters": matters, "rows": rows}).assign(
            effect=-0.3, population=mean, population_lower=mean - half, population_upper=mean + half
        )
        for name, (matters, rows, mean, half) in features.items()
    ).reset_index()
    found = matters_to(table, 0.1).set_index("feature").loc[list(features)]
    expected = ["everyone", "both", "some", "unclear", "some", "nobody", *["unclear"] * 3]
    assert found["matters_to"].tolist() == expected
    assert found["below"].tolist() == [0, 40, 20, 0, 1, 0, 1, 0, 0] and not found["above"].any()
    assert found["users"].tolist() == [40, 40, 40, 20, 40, 40, 40, 2, 40]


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


def test_names_are_whole_adding_keeps_the_place_and_a_phone_compares_with_everyone(show):
    names = ["Documentary", "a tag that is much longer than its column is wide"]
    inclusion = pd.DataFrame(product(range(6), names), columns=["user", "feature"])
    inclusion = inclusion.assign(
        probability=1.0, effect=0.5, rows=50, matters=1.0, population=0.2, total=0.7
    )
    page = show(small())
    page.set_viewport_size({"width": 390, "height": 844})
    page = show(small(inclusion=inclusion, pairs=small().pairs[:0], opening=([0], names)))
    cut = "all => all.filter(x => x.scrollWidth > x.clientWidth + 2).length"
    assert not page.locator(".heat th span").evaluate_all(cut)
    page.focus("#add input")
    before = page.locator("#add input").bounding_box()
    for user in "123":
        enter(page, "add", user)
    assert page.locator("#panels .panel").count() == 4
    assert page.locator("#add input").bounding_box() == before
    assert {"Everyone", "Total"} <= set(
        page.locator("#features thead th:visible").all_inner_texts()
    )


def test_a_group_is_described_by_what_sets_it_apart_and_how_sure_that_is(show):
    rates = pd.DataFrame(
        {"group": ["1", "2"], "feature": "Drama", "rate": [0.9, 0.2], "users": [1.45, 0.55]}
    )
    users = small().inclusion["user"].unique().repeat(2)
    membership = pd.DataFrame(
        {"user": users, "group": ["1", "2"] * 2, "probability": [0.9, 0.1, 0.55, 0.45]}
    )
    page = show(small(group_rates=rates, membership=membership))
    first, second = page.locator("#apart dd").all_text_contents()
    assert "likeliest group of 2 users here, and at least 80% likely for 1" in first
    assert "a taste for or against Drama (90% of them, against 20% of the rest)" in first
    assert "likeliest group of 0 users" in second and "take it as a lead" in second
