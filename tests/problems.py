"""Small problems drawn from the literal model, for the tests of the mathematics."""

from dataclasses import dataclass, replace

import torch
from oracles.exact import exact_posterior
from oracles.known import known_posterior, story_model
from pyro import poutine
from torch import Tensor

from bpfis.model import systems
from bpfis.model.heredity import HEREDITIES, WEAK, Heredity
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.literal import Story, literal_model
from bpfis.model.slabs import Personal, Slab
from bpfis.model.sparse.batch import CELLS, SETS, make_batch
from bpfis.model.sparse.design import Design, Observations, set_keys
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.system import System

RULES = HEREDITIES | {"custom": Heredity(none="coin", some="on", all="off")}
PREFIXES = {2: "pair", 3: "triple"}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def sparse(matrix):
    rows, columns = matrix.nonzero().unbind(1)
    return Sparse.from_entries(rows, columns, matrix[rows, columns], tuple(matrix.shape))


def dense(matrix):
    table = torch.zeros(len(matrix), matrix.width)
    return table.index_put_((matrix.rows, matrix.columns), matrix.weights, accumulate=True)


def scattered(rows, columns, generator, density=0.6, binary=False):
    """A dense matrix with zeros in it, whose other entries have either sign."""
    present = (torch.rand(rows, columns, generator=generator) < density).float()
    size = 0.5 + torch.rand(rows, columns, generator=generator)
    sign = torch.where(torch.rand(rows, columns, generator=generator) < 0.3, -1, 1)
    return present if binary else present * size * sign


@dataclass
class Problem:
    story: Story
    sites: dict[str, Tensor]
    user: Tensor
    item: Tensor
    item_x: Tensor
    response: Tensor | None
    likelihood: str

    @property
    def x(self):
        return self.item_x[self.item]

    def model(self):
        """The sparse model, and its hyperparameters."""
        return story_model(self.story, self.item_x, self.likelihood)

    def rows(self, model):
        return Observations.of(model.design, self.user, self.item, self.response)

    def batch(self, model):
        return make_batch(model.design, self.rows(model), model.system.listed_orders)

    def known(self):
        data = (self.user, self.item_x, self.item, self.response)
        return known_posterior(self.story, self.sites, *data, self.likelihood)

    def exact(self, user):
        mine = self.user == user
        item = self.item[mine]
        if self.likelihood != "softmax":
            rows = (item, self.item_x[item], self.response[mine])
        else:
            catalogue = self.item.unique()
            counts = item.bincount(minlength=self.story.items)[catalogue]
            rows = (catalogue, self.item_x[catalogue], counts)
        return exact_posterior(self.story, self.sites, *rows, self.likelihood)

    def literal(self, **changes):
        """The literal model's trace, with every site given."""
        given = poutine.condition(literal_model, self.sites | changes)
        return poutine.trace(given).get_trace(self.story, self.user, self.item, self.x)

    def literal_scores(self, **changes):
        return self.literal(**changes).nodes["_RETURN"]["value"]

    def values(self, keys, **changes):
        """The sites, as the sparse form's tables for some keys."""
        sites, features = self.sites | changes, self.item_x.shape[1]

        def vectors(first, rest, space):
            return torch.column_stack([sites[first], sites[rest]])[keys[space]]

        values = self.model()[1] | {
            "user": vectors("user_bias", "user_embedding", "users"),
            "item": vectors("item_bias", "item_embedding", "items"),
            "side": torch.zeros(0, 1 + self.story.k),
            "gate": sites["selected"].flatten()[keys["cells"]],
        }
        if self.story.slab == "personal":
            own = sites["weight"] - sites["user_embedding"] @ sites["embedding"].T
            values["personal_weight"] = own.flatten()[keys["cells"], None]
            values["feature"] = sites["embedding"][keys["features"]]
        else:
            values["feature"] = vectors("weight", "embedding", "features")
        if "triple_embedding" in sites:
            values["triple"] = sites["triple_embedding"][keys["features"]]
        for name in sites.keys() & {"population", "feature_noise"}:
            values[name] = sites[name][keys["features"], None]
        for order, prefix in PREFIXES.items():
            if (cells := keys.get(CELLS[order])) is None:
                continue
            place = cells // features**order, set_place(cells, features, order)
            values[f"coin{order}"] = sites[f"{prefix}_coin"][place]
            sets = set_place(keys[SETS[order]], features, order)
            if self.story.slab == "personal":
                values[f"used{order}"] = sites[f"{prefix}_used"][place]
                values[f"personal_{prefix}_weight"] = sites[f"{prefix}_weight"][place][:, None]
            if f"{prefix}_population" in sites:
                values[f"{prefix}_population"] = sites[f"{prefix}_population"][sets, None]
            if self.story.independent_pairs:
                values[f"{prefix}_weight"] = sites[f"{prefix}_weight"][sets, None]
        return values


def set_place(keys, features, order):
    """Where each key's set is in the order of `torch.combinations`."""
    every = set_keys(list(torch.combinations(torch.arange(features), order).T), features)
    return torch.searchsorted(every, keys % features**order)


def plant(
    users=3, rows=8, items=10, features=4, *, seed=0, likelihood="normal", density=0.6,
    binary=False, **story,
):  # fmt: skip
    """Every user has `rows` rows; an item may come more than once."""
    story, generator = Story(users, items, **({"k": 2} | story)), seeded(seed)
    item_x = scattered(items, features, generator, density, binary)
    user = torch.arange(users).repeat_interleave(rows)
    item = torch.randint(items, (len(user),), generator=generator)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + 1000)
        trace = poutine.trace(literal_model).get_trace(story, user, item, item_x[item])
    sites = {
        name: site["value"]
        for name, site in poutine.util.prune_subsample_sites(trace).nodes.items()
        if site["type"] == "sample" and not site["is_observed"]
    }
    problem = Problem(story, sites, user, item, item_x, sites.pop("rating"), likelihood)
    if likelihood == "bernoulli":
        chance = trace.nodes["_RETURN"]["value"].sigmoid()
        return replace(problem, response=torch.bernoulli(chance, generator=generator))
    if likelihood == "softmax":
        chance = everywhere(problem).literal_scores().view(users, items).softmax(1)
        chosen = torch.multinomial(chance, rows, replacement=True, generator=generator)
        return replace(problem, item=chosen.flatten(), response=None)
    return problem


def everywhere(problem):
    """The problem with a row for every user and item."""
    story = problem.story
    user, item = torch.cartesian_prod(torch.arange(story.users), torch.arange(story.items)).T
    return replace(problem, user=user.contiguous(), item=item.contiguous(), response=None)


def rich_design(users, items, generator, user_gated=False):
    """Four gated features in two fields, and four side features: two of items, two of users."""

    def within(rows, columns):
        mask = torch.zeros(4).index_fill(0, torch.tensor(columns, dtype=torch.long), 1)
        return sparse(scattered(rows, 4, generator, 0.7) * mask)

    return Design(
        within(items, [0, 1, 2] if user_gated else [0, 1, 2, 3]),
        within(users, [3] if user_gated else []),
        within(items, [0, 1]),
        within(users, [2, 3]),
        torch.tensor([0, 0, 1, 1]),
        torch.tensor([0, 0, 1, 1]),
    )


def system_of(recipe=systems.BP_FM, k=3, order=2, slab=None, heredity=WEAK, noise=False, **parts):
    slab, k = recipe.slab or slab or Slab(), k * recipe.embeddings
    terms = (*recipe.terms(k), *slab.terms(k, order if recipe.pairs else 1))
    selects = recipe.selections and isinstance(slab, Personal)
    return System(
        tuple(dict.fromkeys(terms)),
        slab,
        Normal(noise),
        heredity if recipe.selections else None,
        **{"sparse_sets": bool(selects)} | parts,
    )


def random_values(system, keys, generator, chains=()):
    """A value for every site, with soft selections."""
    values = dict.fromkeys(("offset", "coin2/rate", "coin3/rate"), torch.full((1, *chains), 0.3))
    for name, site in system.sites.items():
        size = (len(keys[site.space]), *chains)
        if site.width:
            values[name] = 0.6 * torch.randn(*size, site.width, generator=generator)
        else:
            values[name] = torch.rand(size, generator=generator)
    return values
