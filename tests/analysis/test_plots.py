"""The figures show the tables' values, keep people's text literal, and clip nothing."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from bpfis.analysis import plots
from bpfis.data.errors import DataError

NAN = np.nan
CELL = ["probability", "effect", "rows", "matters"]
INCLUSION = pd.DataFrame(
    [
        (1, "Drama", 0.9, 0.32, 41, 0.8),
        (1, "War", 0.2, -1.44, 1500, 0.1),
        (1, "IMAX", 0.5, 0.1, 0, 0.2),
        (2, "Drama", 0.1, -0.05, 7, 0.0),
        (2, "War", 0.7, 0.2, 12, 0.6),
        (2, "IMAX", 0.6, 0.1, 3, 0.3),
    ],
    columns=["user", "feature", *CELL],
)
PAIRS = pd.DataFrame(
    [(1, "War", "Drama", 0.4, -0.07, 9, 0.1), (2, "Drama", "IMAX", 0.3, 0.02, 2, 0.0)],
    columns=["user", "feature_a", "feature_b", *CELL],
)
FEATURES = ["Drama", "War", "IMAX"]
# "$\oops$" is no valid formula: reading it as one would raise.
AWKWARD = ["$x_1$", "=1+1", "<b>", "_x", r"$\oops$", "A long tag " * 9]


def panels(figure, label="heatmap"):
    return [ax for ax in figure.axes if ax.get_label() == label]


def image(ax):
    return np.ma.filled(ax.images[0].get_array(), NAN)


def strings(texts):
    return [text.get_text() for text in texts]


def history(best=2, validation=(0.9, 0.8, 0.85)):
    frame = pd.DataFrame({"epoch": [1, 2, 3], "elbo": [-3, -2, -1.5], "temperature": [1, 0.5, 0.3]})
    frame["validation"] = validation
    frame.attrs.update(metric="RMSE", best_epoch=best)
    return frame


def test_case_study_shows_probability_effect_and_rows():
    figure = plots.case_study(INCLUSION, PAIRS, [1, "2"], FEATURES)
    first, second = panels(figure)
    np.testing.assert_array_equal(image(first), [[0.9, 0.4, NAN], [0.4, 0.2, NAN], [NAN] * 3])
    np.testing.assert_array_equal(image(second)[0], [0.1, NAN, 0.3])
    assert strings(first.texts) == ["90%", "41", "40%", "9", "40%", "9", "20%", "1.5k"]
    effects, others = panels(figure, "effects")
    assert strings(effects.texts) == ["+.29", "−.03", "−.03", "−.29"]
    assert effects.images[0].get_clim() == others.images[0].get_clim() == (-0.29, 0.29)
    hatched = next(c for c in first.collections if c.get_label() == "no evidence")
    assert len(hatched.get_paths()) == 5
    assert [first.get_title(), second.get_title()] == ["User 1", "User 2"]
    assert strings(first.get_yticklabels()) == strings(others.get_xticklabels()) == FEATURES
    assert len(panels(figure, "colour bar")) == 2
    assert figure.canvas.manager is None


def test_a_cell_with_little_evidence_is_veiled():
    def veiled(ax):
        (veil,) = (c for c in ax.collections if c.get_label() == "little evidence")
        return [tuple(path.vertices[0][::-1] + 0.5) for path in veil.get_paths()]

    figure = plots.case_study(INCLUSION, PAIRS, [1], FEATURES)
    assert veiled(*panels(figure)) == veiled(*panels(figure, "effects")) == [(0, 1), (1, 0)]
    assert veiled(*panels(plots.inclusion_heatmap(INCLUSION, [1, 2], FEATURES))) == [(1, 0), (1, 2)]


def test_it_says_in_words_when_no_pair_matters():
    def said(pairs):
        return " ".join(strings(plots.case_study(INCLUSION, pairs, [1, 2], FEATURES).texts))

    assert "No pair of these features matters" in said(PAIRS)
    assert "No pair" not in said(PAIRS.assign(matters=0.6))


def test_negligible_effects_do_not_fill_the_scale():
    faint = INCLUSION.assign(effect=0.01)
    faint.attrs["epsilon"] = 0.1
    (ax,) = panels(plots.case_study(faint, PAIRS[:0], [1], FEATURES), "effects")
    assert ax.images[0].get_clim() == (-0.3, 0.3)


def test_a_feature_never_chosen_is_evidence_under_implicit_feedback():
    first = panels(plots.case_study(INCLUSION.assign(expected=20.2), PAIRS, [1], FEATURES))[0]
    assert image(first)[2, 2] == 0.5
    assert "0/20" in strings(first.texts)


def test_a_narrow_panel_keeps_the_whole_id():
    figure = plots.case_study(INCLUSION.replace({"user": {1: 41400}}), PAIRS, [41400], FEATURES[:2])
    assert panels(figure)[0].get_title() == "41400"


def test_case_study_ticks_features_and_ranks():
    items = pd.DataFrame(
        [("Ran", ["War"], 1, 1), ("Ran", ["War"], 2, 6), ("Up", ["Drama", "IMAX"], 1, 5)],
        columns=["title", "features", "user", "rank"],
    )
    items.attrs["among"] = "100 films"
    (table,) = panels(plots.case_study(INCLUSION, PAIRS, [1, 2], FEATURES, items), "items")

    def line(title):
        y = next(text for text in table.texts if text.get_text() == title).get_position()[1]
        return "".join(strings(text for text in table.texts if text.get_position()[1] == y))

    assert line("Ran") == "Ran" + "·✓·" + "✓✓✓" + "··✓"
    assert line("Up") == "Up" + "✓·✓" + "·✓✓"
    assert strings(table.texts)[-1].startswith("Ranked among 100 films. Blank:")


@pytest.mark.parametrize(
    ("users", "features", "message"),
    [([3], FEATURES, "unknown user '3'"), ([1], ["x"], "unknown feature 'x'"), ([], [], "1 to 6")],
)
def test_case_study_refuses_what_it_cannot_draw(users, features, message):
    with pytest.raises(DataError, match=message):
        plots.case_study(INCLUSION, PAIRS, users, features)


def test_priors_share_one_scale():
    fits = {"weak": (INCLUSION, PAIRS), "strong": (INCLUSION, PAIRS.assign(probability=0.18))}
    figure = plots.prior_comparison(fits, [1, 2], FEATURES)
    assert strings(figure.texts)[::2] == ["weak", "strong"]
    assert [image(ax)[0, 1] for ax in panels(figure)[::2]] == [0.4, 0.18]
    assert {ax.images[0].get_clim() for ax in panels(figure)} == {(0, 1)}


def test_inclusion_heatmap_keeps_the_given_order():
    figure = plots.inclusion_heatmap(INCLUSION, [2, 1], FEATURES)
    (ax,), (effects,) = panels(figure), panels(figure, "effects")
    np.testing.assert_array_equal(image(ax), [[0.1, 0.7, 0.6], [0.9, 0.2, NAN]])
    assert strings(ax.get_yticklabels()) == ["2", "1"]
    np.testing.assert_allclose(image(effects), [[-0.005, 0.14, 0.06], [0.288, -0.288, NAN]])
    bars = ax.collections[-1]
    lengths = [end[0] - start[0] for start, end in bars.get_segments()]
    assert np.argsort(lengths).tolist() == np.argsort([7, 12, 3, 41, 1500]).tolist()


def test_inclusion_heatmap_puts_like_users_together():
    cells = [
        (user, f"f{feature}", 0.1 + 0.8 * ((user + feature) % 2), 0.2, 30, 0.5)
        for user, feature in itertools.product(range(12), range(4))
    ]
    (ax,) = panels(plots.inclusion_heatmap(pd.DataFrame(cells, columns=INCLUSION.columns)))
    assert np.count_nonzero(np.diff(image(ax)[:, 0])) == 1
    assert np.count_nonzero(np.diff(image(ax)[0])) == 1


def test_groups_show_rates_and_sorted_membership():
    rates = pd.DataFrame(
        [
            (0, "War", 0.9, 2.1),
            (0, "Drama", 0.2, 2.1),
            (1, "War", 0.1, 0.9),
            (1, "Drama", 0.7, 0.9),
        ],
        columns=["group", "feature", "rate", "users"],
    )
    membership = pd.DataFrame(
        {"user": [*"aabbcc"], "group": [0, 1] * 3, "probability": [0.2, 0.8, 0.9, 0.1, 1, 0]}
    )
    figure = plots.group_heatmaps(rates, membership)
    assert image(panels(figure)[0]).tolist() == [[0.9, 0.2], [0.1, 0.7]]
    assert strings(panels(figure)[0].get_yticklabels()) == [
        "Group 0 (likeliest for 2 users)",
        "Group 1 (likeliest for 1 user)",
    ]
    assert image(panels(figure, "membership")[0])[0].tolist() == [1, 0.9, 0.2]


def test_training_curves_mark_the_epoch_kept():
    elbo, validation, _ = plots.training_curves(history()).axes
    assert list(elbo.lines[0].get_ydata()) == [-3, -2, -1.5]
    assert validation.get_title() == "Validation RMSE"
    assert validation.lines[1].get_xydata().tolist() == [[2, 0.8]]
    without = plots.training_curves(history(None, NAN))
    assert [ax.get_title() for ax in without.axes] == ["ELBO per row", "Temperature"]


def test_reliability_diagram_bins_and_scores():
    figure = plots.reliability_diagram(
        {"Gibbs": ([0.25] * 4 + [1.0] * 4, [1, 0, 0, 0, 1, 1, 0, 0])}
    )
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[0.25, 0.25], [1, 0.5]]
    assert strings(figure.legends[0].get_texts()) == ["Gibbs (ECE 0.250)"]
    with pytest.raises(DataError, match="2 probabilities for 1 truths"):
        plots.reliability_diagram({"Gibbs": ([0.1, 0.2], [1])})


def test_embedding_sizes_show_mean_and_spread():
    rows = [("ml", "FM", k, seed, k + seed) for k in (8, 16) for seed in (0, 1, 2)]
    rows += [("ml", "EASE", NAN, 0, 12), ("lastfm", "FM", 8, 0, 3)]
    results = pd.DataFrame(rows, columns=["dataset", "system", "k", "seed", "HR"])
    first, second = plots.embedding_sizes(results, "HR").axes
    assert (first.get_title(), second.get_title(), first.get_ylabel()) == ("ml", "lastfm", "HR")
    assert first.lines[0].get_xydata().tolist() == [[8, 9], [16, 17]]
    assert set(first.collections[0].get_paths()[0].vertices[:, 1]) == {8, 10, 16, 18}
    assert list(first.lines[1].get_ydata()) == [12, 12]


def awkward_figure(name):
    grid = list(itertools.product(AWKWARD, AWKWARD))
    inclusion = pd.DataFrame([(*key, 0.7, 0.2, 9, 0.5) for key in grid], columns=INCLUSION.columns)
    none = PAIRS[:0]
    items = pd.DataFrame([(t, AWKWARD, u, 3) for t, u in grid])
    items.columns = ["title", "features", "user", "rank"]
    items.attrs["among"] = " ".join(AWKWARD)
    rates = inclusion.rename(columns={"user": "group", "probability": "rate", "rows": "users"})
    results = pd.DataFrame({"dataset": AWKWARD[4], "system": AWKWARD, "k": 8, "seed": 0, "$x$": 1})
    fits = dict.fromkeys(AWKWARD[4:], (inclusion, none))
    return {
        "case": lambda: plots.case_study(inclusion, none, AWKWARD[1:], AWKWARD[::-1], items),
        "small": lambda: plots.case_study(inclusion.assign(expected=3), none, ["_x"], AWKWARD[3:5]),
        "priors": lambda: plots.prior_comparison(fits, AWKWARD[4:], AWKWARD[3:]),
        "heatmap": lambda: plots.inclusion_heatmap(inclusion),
        "groups": lambda: plots.group_heatmaps(
            rates, inclusion.rename(columns={"feature": "group"})
        ),
        "training": lambda: plots.training_curves(dict.fromkeys(AWKWARD, history())),
        "reliability": lambda: plots.reliability_diagram(dict.fromkeys(AWKWARD, ([0.5], [1]))),
        "sizes": lambda: plots.embedding_sizes(results, "$x$"),
    }[name]()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name", ["case", "small", "priors", "heatmap", "groups", "training", "reliability", "sizes"]
)
def test_awkward_text_stays_literal_and_inside_the_figure(name):
    figure = awkward_figure(name)
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw(renderer)
    texts = figure.findobj(Text)
    assert not any(text.get_parse_math() for text in texts if "$" in text.get_text())
    assert any(text.startswith("_x") for text in strings(texts))
    drawn = figure.get_tightbbox(renderer)
    assert min(drawn.x0, drawn.y0) >= -0.01
    assert drawn.x1 <= figure.get_figwidth() + 0.01
    assert drawn.y1 <= figure.get_figheight() + 0.01
