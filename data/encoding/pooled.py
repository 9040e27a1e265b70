"""One logit for everyone, by which a table's own choices say how a column should be read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, special

RIDGE, STEPS = 0.01, 12


class Pooled:
    """blocks: by column, (rows, terms). Only the sets with a choice among these rows count."""

    def __init__(
        self, blocks: Mapping[Any, np.ndarray], choice: np.ndarray, chosen: np.ndarray
    ) -> None:
        self.choice = choice
        self.owner = np.repeat(np.arange(len(blocks)), [x.shape[1] for x in blocks.values()])
        self.columns = list(blocks)
        self.x = np.hstack([np.zeros((len(choice), 0)), *blocks.values()])
        picks, self.weights = self._sums(chosen), np.zeros(len(self.owner))
        for _ in range(STEPS):  # of Newton's method, none of which moves a score far
            raised = np.exp(self._centred(self.x @ self.weights).clip(-30, 30))
            chance = (raised / self._sums(raised))[:, None]
            apart = self.x - self._sums(chance * self.x)
            curvature = apart.T @ (picks[:, None] * chance * apart)
            self.covariance = np.linalg.inv(curvature + RIDGE * np.eye(len(curvature)))
            step = self.covariance @ (chosen @ apart - RIDGE * self.weights)
            self.weights += step / max(np.abs(step).max(initial=0) / 2, 1)

    def of(self, column: Any) -> np.ndarray:
        """Its terms' weights."""
        return self.weights[self.owner == self.columns.index(column)]

    def p_value(self, column: Any, contrasts: np.ndarray) -> float:
        """Wald's, of some contrasts of a column's weights all being 0. contrasts: (count, terms)"""
        own = self.owner == self.columns.index(column)
        found = contrasts @ self.of(column)
        spread = contrasts @ self.covariance[own][:, own] @ contrasts.T
        return float(special.chdtrc(len(contrasts), found @ np.linalg.solve(spread, found)))

    def explained_by(self, column: Any) -> float:
        """The largest share of another term's variance within sets that a column accounts for."""
        own, x = self.owner == self.columns.index(column), self._centred(self.x)
        fitted = linalg.orth(x[:, own]).T @ x[:, ~own]
        return float(((fitted**2).sum(0) / (x[:, ~own] ** 2).sum(0).clip(1e-9)).max(initial=0))

    def appeal(self) -> np.ndarray:
        """(rows,): how good each one's set is as a whole, which is the log of its denominator."""
        return np.log(self._sums(np.exp((self.x @ self.weights).clip(-300, 300))))

    def _sums(self, x: np.ndarray) -> np.ndarray:
        return pd.DataFrame(x).groupby(self.choice).transform("sum").to_numpy().reshape(x.shape)

    def _centred(self, x: np.ndarray) -> np.ndarray:
        return x - self._sums(x) / self._sums(np.ones_like(x))
