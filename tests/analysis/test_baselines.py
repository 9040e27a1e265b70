import numpy as np
import pandas as pd
from pytest import approx

from bpfis.analysis.baselines import popularity, tuned_biases
from bpfis.data.splits import random_split


def ratings(user_scale, item_scale):
    random = np.random.default_rng(0)
    users, items = random.integers(200, size=(2, 4000))
    effects = random.normal(size=(2, 200))
    rating = user_scale * effects[0, users] + item_scale * effects[1, items]
    frame = pd.DataFrame({"user": users, "item": items, "rating": random.normal(3 + rating)})
    return random_split(frame, 0, validation=0.4)


def test_biases_solve_the_ridge_problem():
    split = ratings(1, 0.5)
    model, train = tuned_biases(split.train, split.validation), split.train
    x = np.hstack([np.eye(200)[train["user"]], np.eye(200)[train["item"]]])
    penalty = np.diag(np.repeat([model.user_penalty, model.item_penalty], 200))
    exact = np.linalg.solve(x.T @ x + penalty, x.T @ (train["rating"] - train["rating"].mean()))
    fitted = pd.concat([model.user_bias.sort_index(), model.item_bias.sort_index()])
    assert fitted.to_numpy() == approx(exact, abs=1e-3)


def test_tuning_shrinks_the_side_that_has_no_effect():
    split = ratings(1, 0)
    model = tuned_biases(split.train, split.validation)
    assert model.user_penalty <= 3 and model.item_penalty >= 30


def test_strangers_get_the_mean():
    train = pd.DataFrame({"user": ["a", "b"], "item": ["x", "y"], "rating": [1.0, 4.0]})
    model = tuned_biases(train, train[:0])
    assert model.predict(pd.DataFrame({"user": ["c"], "item": ["z"]})) == approx([2.5])


def test_popularity_counts_users_not_rows():
    train = pd.DataFrame({"user": [1, 1, 1, 1, 2], "item": list("aaabb")})
    assert popularity(train)([1, 9], ["b", "new", "a"]).tolist() == [[2, 0, 1]] * 2
