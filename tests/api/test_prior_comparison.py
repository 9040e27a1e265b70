import pytest

import bpfis
from bpfis.data.splits import random_split

SMALL = {"users": 120, "rows": 80, "items": 200, "features": 8, "per_item": 3}
PAPER = {"slab": "personal", "pi1": 0.5, "pair_rate": 1}
QUICK = {"k": 4, "progress": False, "sweeps": 100, "heredity": ["strong", "weak"]}


def compared(planted, **settings):
    split = random_split(planted.ratings, 0, validation=0.15, test=0.15)
    return bpfis.compare(split.train, split.held_out, planted.items, **QUICK | settings)


@pytest.mark.parametrize("truth", ["strong", "weak"])
@pytest.mark.slow
def test_it_picks_the_heredity_that_made_the_data(truth):
    planted = bpfis.plant(**SMALL, heredity=truth, **PAPER, pair_scale=1.5)
    found = compared(planted)
    assert found.table.set_index("prior")["log_density"].idxmax() == truth
    assert found.best == truth and found.verdict.endswith(f"closest to {truth}")
    shares = found.table.set_index("prior")[["on_with_none", "on_with_one", "on_with_both"]]
    assert shares.loc["strong"].tolist()[:2] == [0, 0] and shares.loc[truth, "on_with_both"] > 0.5
    assert shares.loc["weak", "on_with_none"] == 0 < shares.loc["weak", "on_with_one"]


@pytest.mark.slow
def test_it_says_so_when_nothing_tells_the_priors_apart():
    planted = bpfis.plant(**SMALL)
    # With one feature on an item there are no pairs for heredity to govern.
    planted.items["features"] = planted.items["features"].str[:1]
    found = compared(planted, epochs=20)
    assert found.best is None
    assert found.verdict.startswith("no clear difference: ")


@pytest.mark.slow
def test_no_heredity_is_learned_where_no_pair_is_on():
    found = compared(bpfis.plant(**SMALL, **PAPER | {"pair_rate": 1e-9}))
    assert found.best is None and "Too few" in found.verdict


def test_it_needs_two_priors():
    with pytest.raises(ValueError, match="two or more different priors"):
        compared(bpfis.plant(**SMALL), heredity=["weak", bpfis.Heredity()])


@pytest.mark.slow
def test_it_picks_the_slab_that_made_the_data():
    planted = bpfis.plant(**SMALL, **PAPER, noise=0.5)
    found = compared(planted, heredity=None, slab=["embedding", "personal"])
    assert list(found.models) == ["embedding", "personal"] and found.best == "personal"
