"""Planted ratings at any size, with long-tailed users, items and features."""

import numpy as np
import pandas as pd

K = 4


def long_tailed(
    rows: int, users: int, items: int, features: int = 1000, per_item: int = 5, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Ratings and an item table. Each user heeds a random half of the features."""
    random = np.random.default_rng(seed)

    def popular(count: int, size: int | tuple[int, int]) -> np.ndarray:
        weight = random.permutation(1 / (np.arange(count) + count / 100))
        return np.searchsorted(np.cumsum(weight / weight.sum())[:-1], random.random(size))

    # Pairs repeat, so more are drawn than are kept.
    drawn = rows + rows // 2
    pair = np.unique(popular(users, drawn) * items + popular(items, drawn))
    user, item = np.divmod(np.sort(random.permutation(pair)[:rows]), items)
    tags = np.sort(popular(features, (items, per_item)), axis=1)
    weight = random.normal(0, 0.5, features)
    rating = random.normal(size=len(user)) + random.normal(0, 0.5, users)[user]
    rating += random.normal(0, 0.5, items)[item]
    for _ in range(K):
        rating += random.normal(0, 0.5, users)[user] * random.normal(0, 0.5, items)[item]
    heeds = random.random((users, 64)) < 0.5
    for place in range(per_item):
        tag = tags[item, place]
        fresh = tag != tags[item, place - 1] if place else True
        rating += heeds[user, tag % 64] * weight[tag] * fresh
    listed = ["|".join(f"t{tag}" for tag in np.unique(row)) for row in tags]
    return (
        pd.DataFrame({"user": user, "item": item, "rating": rating.round(2)}),
        pd.DataFrame({"item": range(items), "tags": listed}),
    )
