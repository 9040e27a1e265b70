"""A joint-distribution test of the sampler over all the weights, after Geweke (2004).

Draw everything from the prior, and ratings from that. The draw is then also one from the
posterior, so correct sweeps leave the joint distribution as it was: no function of the state and
the ratings moves on average. Independent repeats give honest standard errors, which one long
chain would not.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest
import torch
from problems import RULES, rich_design, seeded, system_of
from scipy import stats
from torch.testing import assert_close

from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.kernels import noise, regression, users
from bpfis.inference.mcmc.kernels import priors as prior_kernels
from bpfis.inference.mcmc.samplers import of_everything
from bpfis.inference.mcmc.state import Step
from bpfis.inference.mcmc.target import Target
from bpfis.model import priors, systems
from bpfis.model.generative import Model
from bpfis.model.likelihoods.bernoulli import Bernoulli
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.likelihoods.tails import DEGREES
from bpfis.model.priors import MEAN_STRENGTH, RATE_STRENGTH, Priors, ScalePrior
from bpfis.model.slabs import Designed, Personal
from bpfis.model.sparse.batch import ORDER, SETS, make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.sittings import Sittings
from bpfis.model.terms import ids

pytestmark = pytest.mark.slow

# Lighter tails than the product's, so that every statistic has a variance.
SHAPE, RATE, SHRUNK_RATE, QUIET_RATE = 4.0, 1.5, 0.7, 0.4
PI1, PI2 = 0.6, 0.35
# So few users would use no pair under the product's prior. Its first count is below 1, like this.
GATE_PRIOR, USED_PRIOR, DENSITY_MEAN = (1.0, 1.5), (0.5, 1.3), 0.25
USERS, ITEMS = 6, 5
STARS = Ordinal(levels=(-1.5, -0.5, 0.0, 0.5, 1.5), shares=(0.1, 0.2, 0.3, 0.25, 0.15))
REPEATS, SWEEPS, LIMIT = 2000, 3, 4.0


@pytest.fixture(autouse=True)
def light_tails(monkeypatch):
    monkeypatch.setattr(priors, "SHAPE", SHAPE)
    monkeypatch.setattr(priors, "RATE", RATE)
    monkeypatch.setattr(priors, "SHRUNK_RATE", SHRUNK_RATE)
    monkeypatch.setattr(priors, "QUIET_RATE", QUIET_RATE)
    monkeypatch.setattr(prior_kernels, "DENSITY_MEAN", DENSITY_MEAN)
    monkeypatch.setattr(noise, "LEAST_LOG_NOISE", -12.0)  # the prior's draws have no such bound
    # So that some of each user's few cells take part in their joint step, and some are held.
    monkeypatch.setattr(users, "FEWEST_ROWS", 2)
    monkeypatch.setattr(users, "MOST_CELLS", 3)


class Joint:
    """The repeats run side by side, as chains that each have ratings of their own."""

    RATES: ClassVar = {"rate_prior": GATE_PRIOR, "pair_rate_prior": USED_PRIOR}  # the sampler's

    def __init__(
        self,
        learn,
        groups=1,
        clicks=False,
        stars=False,
        extras=False,
        heavy=False,
        pair_rate=None,
        **system,
    ):
        self.system, self.clicks = system_of(k=2, **system), clicks
        if clicks:
            self.system = replace(self.system, likelihood=Bernoulli())
        self.design = design = rich_design(USERS, ITEMS, seeded(0), user_gated=True)
        places = torch.cartesian_prod(torch.arange(USERS), torch.arange(ITEMS))
        rows = Observations.of(design, *places[torch.arange(len(places)) % 3 > 0].T.contiguous())
        if stars:
            self.system = replace(self.system, likelihood=STARS)
        if heavy:
            likelihood = replace(self.system.likelihood, heavy_tails=True)
            self.system = replace(self.system, likelihood=likelihood)
        if pair_rate == 1:
            self.system = replace(self.system, sparse_sets=False)
        if extras:
            rows = replace(rows, time=torch.rand(len(rows), generator=seeded(1)).double() * 4)
            sizes = {"user": USERS, "item": ITEMS}
            profiles = {n: torch.randn(sizes[n] + 1, 2, generator=seeded(2)) / 2 for n in sizes}
            sittings = Sittings((2.0, 1.0), rows.user, rows.time)
            self.design = design = replace(design, sittings=sittings, profiles=profiles)
            self.system = replace(self.system, terms=(*self.system.terms, ids.sitting_bias()))
        self.stars, self.batch = stars, make_batch(design, rows, self.system.orders)
        self.heavy, learned = heavy, self.system.used_orders if pair_rate is None else ()
        sets = {order: self.batch.keys[SETS[order]] for order in learned}
        self.priors = Priors(
            design, torch.tensor([PI1]), PI2, learn, groups, pair_rate, sets, **self.RATES
        )

    def draw(self, random):
        """Everything from the prior, and ratings from that."""

        def tensor(array):
            return torch.tensor(array, dtype=torch.float32)

        def beta(mean, *shape):
            rate = random.beta(RATE_STRENGTH * mean, RATE_STRENGTH * (1 - mean), shape)
            return tensor(rate).clamp(1e-6, 1 - 1e-6)

        keys, priors, n, groups = self.batch.keys, self.priors, REPEATS, self.priors.groups
        values = {
            name: tensor(random.normal(0, sd, (1, n))) for name, sd in self.system.points.items()
        }
        values["gate/rate"] = beta(PI1, priors.slots("gate"), n, groups)
        for order in self.system.orders:
            values[f"coin{order}/rate"] = beta(PI2, priors.slots(f"coin{order}"), n)
        if priors.learn_rates == "gates":
            values["gate/rate"] = tensor(random.beta(*GATE_PRIOR, values["gate/rate"].shape))
        for name in (f"used{order}" for order in self.system.used_orders):
            density = random.exponential(DENSITY_MEAN, (1, n))
            on, off = USED_PRIOR[0] * np.exp(density), USED_PRIOR[1] / np.exp(density)
            own = random.beta(on, off, (priors.slots(name) - 1, n))
            drawn = tensor(np.concatenate([own, on / (on + off)]))
            values[f"{name}/density"] = tensor(density)
            values[f"{name}/rate"] = drawn if priors.learns(name) else 0 * drawn + priors.pair_rate
        share = random.dirichlet(np.ones(groups), (1, n))
        values["group_share"] = tensor(share)
        values["membership"] = tensor(random.multinomial(1, share, (USERS, n)))
        for name, site in self.system.sites.items():
            if not site.width:
                rate = priors.rate(name, keys[site.space], values)
                values[name] = (tensor(random.random((len(keys[site.space]), n))) < rate).float()
                continue
            fields = len(priors.start(self.system)[f"{name}/loc"])
            faint = SHRUNK_RATE if name == "feature" else QUIET_RATE
            rate = faint if name in self.system.slab.shrunk else RATE
            precision = random.gamma(SHAPE, 1 / rate, (fields, n, site.width))
            if site.floor:
                floor, centre, strength = ScalePrior.of(self.system, site)
                whole = stats.gamma(strength / 2, scale=2 / strength / centre**2)
                column, columns = priors.columns(site)
                below = whole.cdf(floor**-2 if floor else np.inf) * random.random((columns, n, 1))
                precision = whole.ppf(below)[column.numpy()]
            scale = values[f"{name}/scale"] = tensor(precision).rsqrt()
            values[f"{name}/loc"] = (
                scale * tensor(random.normal(size=scale.shape)) / MEAN_STRENGTH**0.5
            )
            values[f"{name}/loc"] *= name not in self.system.slab.centred
            if name in self.design.profiles:
                spread = tensor(random.gamma(SHAPE, 1 / SHRUNK_RATE, scale.shape)).rsqrt()
                slope = spread * tensor(random.normal(size=(2, n, site.width)))
                values |= {f"{name}/slope_scale": spread, f"{name}/slope": slope}
            loc, scale = priors.of_weights(site, keys[site.space], values)
            values[name] = loc + scale * tensor(random.normal(size=loc.shape))
        score = self.system.score(self.batch, values)
        if self.clicks:
            return values, (score + tensor(random.logistic(size=score.shape)) > 0).float()
        standard = (
            random.standard_t(DEGREES, score.shape)
            if self.heavy
            else random.normal(size=score.shape)
        )
        latent = score + self.noise(values) * tensor(standard)
        if self.stars:
            level = (latent[..., None] > STARS.cuts(values)).sum(-1)
            return values, torch.tensor(STARS.levels)[level]
        return values, latent

    def noise(self, values):
        return self.system.likelihood.parameters(self.batch, values)["log_noise"].exp()

    def statistics(self, values, response):
        """Each is (repeats,)."""

        def mean(table):
            return table.transpose(0, 1).reshape(REPEATS, -1).mean(1)

        score = self.system.score(self.batch, values)
        error = (
            response - score.sigmoid() if self.clicks else (response - score) / self.noise(values)
        )
        found = {"error": mean(error.square()).add(1e-6).log(), "mean error": mean(error).square()}
        found |= {name: mean(values[name]) for name in self.system.points}
        if self.stars:
            given = self.system.likelihood.parameters(self.batch, values)
            found["fit"] = mean(
                self.system.likelihood.distribution(score, **given).log_prob(response)
            )
            found |= {f"{name} size": mean(values[name].square()) for name in STARS.widths}
        for name in self.design.profiles:
            slope, spread = values[f"{name}/slope"], values[f"{name}/slope_scale"]
            found |= {f"{name} slope": mean((slope / spread) ** 2), f"{name} slopes": mean(spread)}
        found["offset size"] = mean(values["offset"].square())
        found["share"] = mean(values["group_share"].square())
        for name, site in self.system.sites.items():
            value, keys = values[name], self.batch.keys[site.space]
            used = f"used{ORDER.get(site.space)}"
            if site.personal and used in values and name != used:  # or else it is never drawn
                found[name] = mean(value.flatten(1).square() * values[used])
                found[f"{name} sum"] = mean(value.flatten(1) * values[used])
                part = values[f"{name}/scale" if site.width else f"{name}/rate"]
                found[f"{name} prior"] = mean(part.log())
                continue
            if site.width:
                loc, scale = self.priors.of_weights(site, keys, values)
                found[name] = mean(((value - loc) / scale).square())
                found[f"{name} size"] = mean(value.abs())
                found[f"{name} loc"] = mean(
                    (values[f"{name}/loc"] / values[f"{name}/scale"]).square()
                )
                found[f"{name} scale"] = mean(values[f"{name}/scale"].log())
            else:
                rate = values[f"{name}/rate"]
                found |= {
                    name: mean(value),
                    f"{name} rate": mean(rate),
                    f"{name} spread": mean(rate**2),
                }
                if name != "gate" or self.priors.groups == 1:
                    found[f"{name} gap"] = mean(
                        (value - self.priors.rate(name, keys, values)).square()
                    )
        found |= {name: mean(values[name]) for name in values if name.endswith("/density")}
        if self.system.selects:
            scope = self.system.scope(self.batch, values)
            found |= {f"on {order}": mean(scope.selection(order)) for order in self.system.orders}
        return found

    def run(self, values, response, sweeps):
        target = Target(Model(self.system, self.priors), replace(self.batch, response=response))
        chain = Chain(target, of_everything(target), values, (0,))
        chain.kernels = [replace(kernel, period=1) for kernel in chain.kernels]
        chain.run(sweeps - 1)
        chain.run(1, long=True)  # whose draws are overrelaxed
        return chain

    def drifts(self):
        """How far the sweeps move each statistic, in standard errors."""
        values, response = self.draw(np.random.default_rng(0))
        before = self.statistics(values, response)
        after = self.statistics(self.run(values, response, SWEEPS).state.values, response)
        changes = {name: after[name] - before[name] for name in before}
        return {
            name: round(float(change.mean() / (change.std() / REPEATS**0.5 + 1e-9)), 1)
            for name, change in changes.items()
        }


CASES = {
    "weak, with triples": {"learn": "overall", "order": 3},
    "none, a rate for each feature": {"learn": "feature", "heredity": RULES["none"]},
    "weak, with each user's own noise": {"learn": "overall", "noise": True},
    "a weight for each user and pair": {"learn": None, "recipe": systems.PFM},
    "personal": {"learn": "gates", "slab": Personal(), "order": 3},
    "personal, strong, in groups": {
        "learn": None,
        "slab": Personal(),
        "heredity": RULES["strong"],
        "groups": 2,
    },
    "personal, clicks": {"learn": "gates", "slab": Personal(), "clicks": True},
    "an experiment": {"learn": "gates", "slab": Designed(), "noise": True},
    "an experiment, clicks": {"learn": "gates", "slab": Designed(), "clicks": True},
    "personal, stars": {"learn": "gates", "slab": Personal(), "stars": True},
    "sittings, and who rated what": {"learn": "gates", "slab": Personal(), "extras": True},
    "personal, heavy tails": {"learn": "gates", "slab": Personal(), "heavy": True, "noise": True},
    "personal, stars with heavy tails": {
        "learn": "gates",
        "slab": Personal(),
        "stars": True,
        "heavy": True,
    },
    "personal, no heredity, every rate": {
        "learn": "feature",
        "slab": Personal(),
        "heredity": RULES["none"],
    },
    "personal, a given rate of pairs": {
        "learn": "overall",
        "slab": Personal(),
        "pair_rate": 0.4,
        "heredity": RULES["custom"],
    },
    "personal, the paper's rule": {"learn": "gates", "slab": Personal(), "pair_rate": 1},
    "groups, stars with heavy tails": {"learn": None, "groups": 2, "stars": True, "heavy": True},
    "personal, everything on": {"learn": None, "slab": Personal(), "recipe": systems.FM},
    "personal, weak, in groups": {"learn": None, "slab": Personal(), "groups": 3},
    "everything on, with triples": {"learn": None, "recipe": systems.FM, "order": 3},
    "strong, in groups": {"learn": "overall", "heredity": RULES["strong"], "groups": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_sweeps_keep_the_joint_distribution(case):
    drifts = Joint(**CASES[case]).drifts()
    assert not {name: drift for name, drift in drifts.items() if not abs(drift) < LIMIT}


@pytest.mark.parametrize("mistake", ["spread", "shape"])
def test_the_test_catches_a_wrong_conditional(monkeypatch, mistake):
    if mistake == "spread":
        normal = regression.normal_by_chain
        monkeypatch.setattr(regression, "normal_by_chain", lambda *given: 1.05 * normal(*given))
    else:
        monkeypatch.setattr(priors, "SHAPE", SHAPE + 0.3)
    assert max(map(abs, Joint("overall").drifts().values())) > LIMIT


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("pair_rate_prior", (0.5, 1.9)),
        ("rate_prior", (1.0, 1.8)),
        ("bpfis.inference.mcmc.kernels.noise.DEGREES", DEGREES - 1),
    ],
)
def test_the_test_catches_a_wrong_prior_of_the_personal_slab(monkeypatch, name, wrong):
    if name in Joint.RATES:
        monkeypatch.setitem(Joint.RATES, name, wrong)
    else:
        monkeypatch.setattr(name, wrong)
    assert max(map(abs, Joint(**CASES["personal, heavy tails"]).drifts().values())) > LIMIT


@pytest.mark.parametrize("case", CASES)
def test_each_kernel_moves_what_it_declares_and_keeps_the_scores_true(case):
    joint = Joint(**CASES[case])
    chain = joint.run(*joint.draw(np.random.default_rng(1)), 3)
    state, step = chain.state, Step(seeded(0))
    for kernel in chain.kernels:
        before = {name: value.clone() for name, value in state.values.items()}
        old, (state, _) = state, kernel(state, step)
        changed = {name for name in before if not torch.equal(before[name], state.values[name])}
        assert changed <= set(kernel.updates), kernel
        assert all(torch.equal(before[name], old.values[name]) for name in before), kernel
    assert chain.updated >= {*joint.system.sites, *joint.system.points}
    assert_close(state.score, joint.system.score(joint.batch, state.values), atol=5e-3, rtol=1e-3)
    assert joint.clicks or 0.8 < chain.acceptance["log_noise"].mean() < 1
    assert ("group" in chain.acceptance) == ("groups" in CASES[case])
