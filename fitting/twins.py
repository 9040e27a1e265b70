"""Features that the rows cannot tell apart, from each other or from a user's general level.

Two gates for one thing would each be on half of the time, and hide the taste that they share.
"""

import numpy as np
from scipy.sparse import csr_array

# Two features are one when the square of their correlation over the rows reaches this.
ALIKE = 0.99
COVERED = 0.9  # the share of rows from which a column counts as having a value in all


def constant(sums: np.ndarray, squares: np.ndarray, rows: int) -> np.ndarray:
    """Which features have one value in every row, from their sums and sums of squares."""
    return (squares > 0) & (squares - sums**2 / rows <= 1e-12 * squares)


def twins(gram: csr_array, sums: np.ndarray, rows: int, side: np.ndarray) -> np.ndarray:
    """(twins, 3): a feature, the one that stands for it, and the sign of their correlation.

    `gram` holds the features' products, summed over rows. The first of some twins stands for them;
    but of two opposites the rarer does, so that a row with neither has the usual value.
    """
    variance, free, found = gram.diagonal() - sums**2 / rows, np.ones(len(sums), bool), []
    for one in np.argsort(np.where(sums > rows / 2, 1, 0), kind="stable"):
        if not free[one]:
            continue
        free[one] = False
        covariance = gram[[one]].toarray()[0] - sums * sums[one] / rows
        alike = free & (side == side[one]) & (covariance**2 >= ALIKE * variance * variance[one])
        found += [(other, one, np.sign(covariance[other])) for other in np.flatnonzero(alike)]
        free &= ~alike
    return np.array(found, np.int64).reshape(-1, 3)


def baselines(gram: csr_array, rows: int, column: np.ndarray) -> np.ndarray:
    """Marks the commonest value of each column that has one value in nearly every row.

    A taste for that value is also a taste against all the others, so chains would settle on either
    account. `column` is each feature's, or −1 for a number.
    """
    counts, found = gram.diagonal(), np.zeros(len(column), bool)
    for members in (np.flatnonzero(column == one) for one in np.unique(column[column >= 0])):
        apart = np.isclose(gram[members][:, members].sum(), counts[members].sum())
        if apart and len(members) > 1 and counts[members].sum() >= COVERED * rows:
            found[members[counts[members].argmax()]] = True
    return found
