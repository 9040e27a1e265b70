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
