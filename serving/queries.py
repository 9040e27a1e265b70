"""Users and items in a context, as rows to score."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bpfis.data.encoding import Rows
from bpfis.data.errors import DataError
from bpfis.fitting.fit import Fit
from bpfis.model.sparse.design import Observations

Context = Mapping[str, Any] | None


def in_context(
    fit: Fit, user: np.ndarray, item: np.ndarray, context: Context | pd.DataFrame
) -> Observations:
    """A table has a context for each row."""
    if isinstance(context, pd.DataFrame):
        if len(context) != len(user):
            raise DataError("context: give one value for each column, or a row for each user")
        return fit.observations(Rows(user, item, None, fit.encoding.contexts(context)))
    if context is None:
        return Observations.of(fit.posterior.design, fit.codes(user), fit.codes(item))
    matrix = fit.encoding.context_row(context)[np.zeros(len(user), int)]
    return fit.observations(Rows(user, item, None, matrix))


def has_rows(fit: Fit, role: str, codes: Tensor) -> np.ndarray:
    """Whether the model has seen rows of each user or item."""
    return (fit.row_counts(role)[codes] > 0).cpu().numpy()
