"""The default model, as the paper tells it. Copy it to change it: docs/pyro.md shows how.

A cell is one user's copy of a feature or a pair. A weight is a row of a table, (keys, width), and
any parallel draws lie to the left of that.
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

from bpfis.model.cells import Cells
from bpfis.model.selection import Selection


def story(data: Cells) -> Tensor:
    """Draw everything that some rows touch, observe their responses, and return their scores."""
    plate = data.plates()

    def normal(name: str) -> Tensor:
        return pyro.sample(name, dist.Normal(*data.prior(name)).to_event(1))

    # 1. Each feature and each pair has a rate, and an effect that everyone shares.
    with plate("features"):
        rate = pyro.sample("rate", dist.Beta(*data.rate_prior))
        population, feature_vector = normal("population"), normal("feature")
    with plate("pairs"):
        pair_rate = pyro.sample("pair_rate", dist.Beta(*data.pair_rate_prior))
        pair_population = normal("pair_population")

    # 2. Users, items and ungated features each have a bias and then a vector. Sittings have a bias.
    with plate("users"):
        user = normal("user")
    with plate("items"):
        item = normal("item")
    with plate("sides"):
        side = normal("side")
    with plate("sittings"):
        sitting = normal("sitting")
    with plate("shared"):
        offset = pyro.sample("offset", dist.Normal(*data.prior("offset")))

    # 3. Each user switches each feature on or off. Their weight for it is like similar users'.
    with plate("cells"):
        gate = pyro.sample("gate", Selection(rate[..., data.feature]))
        own = pyro.sample("personal_weight", data.slab("personal_weight"))
        similar = user[..., data.user, 1:] * feature_vector[..., data.feature, :]
        weight = pyro.deterministic("weight", own + similar.sum(-1, keepdim=True), event_dim=1)

    # 4. Their gates, and a coin where the heredity leaves it open, allow some pairs. They use some.
    with plate("pair_cells"):
        coin = pyro.sample("coin2", Selection(data.pi2))
        allowed = data.heredity.select([gate[..., data.first], gate[..., data.second]], coin)
        used = pyro.sample("used2", Selection(pair_rate[..., data.pair]))
        pair_on = pyro.deterministic("pair_selected", allowed * used, event_dim=0)
        pair_weight = pyro.sample("personal_pair_weight", data.slab("personal_pair_weight"))

    # 5. A row's score adds up what the row holds, each times its value there.
    who = data.by_row("users", user) + data.by_row("user_sides", side)
    what = data.by_row("items", item) + data.by_row("item_sides", side)
    effects = (
        data.by_row("sittings", sitting)
        + data.by_row("features", population)
        + data.by_row("pairs", pair_population)
        + data.by_row("cells", gate[..., None] * weight)
        + data.by_row("pair_cells", pair_on[..., None] * pair_weight)
    )
    score = offset + (who + what + effects)[..., 0] + (who * what)[..., 1:].sum(-1)

    # 6. The response is drawn around it: stars, say, with a noise of the user's own.
    response = data.likelihood.distribution(score, **data.noise(plate))
    with plate("rows"):
        pyro.sample(data.likelihood.observed, response, obs=data.response)
    return score
