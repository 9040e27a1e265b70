"""Small choice studies and logs, drawn without any of the package's code."""

import numpy as np
import pandas as pd

BRANDS = np.array(["acme", "bolt", "core"])


def survey(users=60, tasks=14, seed=0, none=None, items=0):
    """Every third user ignores the zoom. `none` is "row", "blank" or None."""
    random = np.random.default_rng(seed)
    user, task, place = (x.ravel() for x in np.indices((users, tasks, 3)))
    size = len(user)
    brand, zoom = random.integers(3, size=size), random.integers(2, size=size)
    price = random.integers(10, 31, size) * 10
    score = np.array([1.0, 0, -1])[brand] + 3 * zoom * (user % 3 > 0) - (price - 200) / 50
    rows = pd.DataFrame({"respondent": user, "task": task, "alternative": place + 1})
    rows = rows.assign(brand=BRANDS[brand], zoom=zoom, price=price)
    if items:
        item = random.random((users * tasks, items)).argsort(1)[:, :3].ravel()
        score += np.linspace(-2, 2, items)[item] + 1.5 * (-1.0) ** (user + item)
        rows["item"] = item
    score = np.column_stack([score.reshape(-1, 3), np.full(size // 3, 2 if none else -np.inf)])
    picked = (score + random.gumbel(size=score.shape)).argmax(1)
    rows["chosen"] = (picked.repeat(3) == place).astype(int)
    if none != "row":
        return rows
    nones = rows[place == 0].assign(alternative=4, brand="none", zoom=0, price=0)
    rows = pd.concat([rows, nones.assign(chosen=(picked == 3).astype(int))])
    return rows.sort_values(["respondent", "task", "alternative"], ignore_index=True)


def conditional_logit(rows, columns, sets=("respondent", "task"), weight=None):
    """A part-worth and its standard error for each number, and for each level against their mean.

    With `weight`, the errors are those of a weighted sample of respondents.
    """
    blocks = [rows[[c]] if rows[c].dtype.kind in "if" else pd.get_dummies(rows[c]) for c in columns]
    x, chosen = pd.concat(blocks, axis=1).astype(float), rows["chosen"].to_numpy(float)
    which = rows.groupby(list(sets)).ngroup().to_numpy()
    x -= x.groupby(which).transform("mean")
    unit = np.array([x[block.columns].std().max() for block in blocks for _ in block])
    x, worth = x / unit, np.zeros(x.shape[1])
    counts = np.ones(len(rows)) if weight is None else rows[weight].to_numpy()
    for _ in range(30):
        raised = np.exp(x @ worth)
        chance = (raised / raised.groupby(which).transform("sum")).to_numpy()
        apart = (x - x.mul(chance, axis=0).groupby(which).transform("sum")).to_numpy()
        spread = np.linalg.pinv(apart.T * (counts * chance) @ apart, 1e-9)
        worth += spread @ ((counts * chosen) @ apart)
    if weight is not None:
        pulls = pd.DataFrame(apart.T * counts * chosen).T.groupby(rows[sets[0]].to_numpy()).sum()
        spread = spread @ (pulls.T @ pulls).to_numpy() @ spread
    return pd.DataFrame({"worth": worth / unit, "error": np.diag(spread) ** 0.5 / unit}, x.columns)


def chosen_by(score, size=3, seed=0):
    """For sets of `size` rows: 1 in the row that a logit on `score` picks, and 0 in the rest."""
    score = np.reshape(np.asarray(score), (-1, size))
    utility = score + np.random.default_rng(seed).gumbel(size=score.shape)
    return (utility == utility.max(1, keepdims=True)).ravel().astype(int)
