"""Files that earlier releases wrote must open whole. Never regenerate them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bpfis

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["v1-ratings", "v1-gibbs", "v1-implicit"])
def test_a_stored_model_gives_the_predictions_stored_with_it(name):
    model = bpfis.load(FIXTURES / f"{name}.bpfis")
    stored = pd.read_csv(FIXTURES / f"{name}.csv", dtype={"user": str})
    predicted = model.predict(stored)
    for column in ("mean", "sd"):
        np.testing.assert_allclose(predicted[column], stored[column], rtol=1e-3, atol=1e-4)
    terms = model.explain("u0", 0)
    assert terms["contribution"].sum() == pytest.approx(model.scores("u0", 0).item(), abs=1e-4)
    model.fold_in(stored.assign(user="new", rating=stored["mean"]))
    assert model.recommend("new", k=1)["known_user"].all()
