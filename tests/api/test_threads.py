"""One model, or several, used from several threads at once."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch
from worlds import QUICK, SHORT_CHAINS, Pooled, shared_fit, world

import bpfis

pytestmark = pytest.mark.slow


@pytest.fixture
def pool():
    """Threads that are switched as often as Python allows."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_every_change_from_four_threads_is_kept(pool):
    model, rows = copy(shared_fit("ratings")), world().newcomer.head(5)
    calls = [model.update if n % 7 == 0 else model.fold_in for n in range(20)]
    list(pool.map(lambda n: calls[n](rows.assign(user=100 + n)), range(20)))
    assert model.recommend(range(100, 120), 1)["known_user"].all()


def test_fits_in_threads_equal_those_made_one_by_one(pool):
    def fitted(seed):
        told = world(("ratings", "implicit", "clicks")[seed % 3])
        own = {"sweeps": None, "refine": None, "interaction": Pooled() if seed == 3 else None}
        model = bpfis.Recommender(**QUICK | own | {"seed": seed}).fit(told.train, told.items)
        planted = bpfis.plant(users=3, rows=4, items=5, features=3, per_item=1, seed=seed)
        return np.append(model.scores([1, 2]), planted.ratings["rating"])

    alone = list(map(fitted, range(4)))
    torch.set_default_dtype(torch.float64)
    try:
        together = list(pool.map(fitted, range(4)))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(together, alone, atol=1e-4)


@pytest.mark.parametrize("feedback", ["ratings", "implicit"])
@pytest.mark.parametrize("change", ["fold_in", "update"])
@SHORT_CHAINS
def test_a_reader_sees_the_old_model_or_the_new(pool, feedback, change):
    model, told = copy(shared_fit(feedback)), world(feedback)
    rows = pd.concat([told.newcomer, told.test.head(5).assign(item=500)])

    def answer():
        return model.recommend(k=200, reasons=True).to_csv()

    def read():
        seen = {answer()}
        while not writer.done():
            seen.add(answer())
        return seen

    old, writer = answer(), pool.submit(getattr(model, change), rows)
    seen = set.union(*(reader.result() for reader in [pool.submit(read) for _ in range(2)]))
    assert writer.result() is model and old in seen and answer() != old
    assert seen <= {old, answer()}


def test_a_model_that_has_been_changed_can_be_pickled():
    model = copy(shared_fit("ratings")).fold_in(world().newcomer)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).scores(24), model.scores(24))
