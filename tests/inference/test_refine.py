"""A joint-distribution test of the sampler over all the weights, after Geweke (2004).

Draw everything from the prior, and ratings from that. The draw is then also one from the
posterior, so correct sweeps leave the joint distribution as it was: no function of the state and
the ratings moves on average. Independent repeats give honest standard errors, which one long
chain would not.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from problems import RULES, rich_design, seeded
from torch.testing import assert_close

from bpfis.inference import noise, refine
from bpfis.inference.conjugate import Rates
from bpfis.inference.guide import Guide
from bpfis.model.batch import make_batch
from bpfis.model.design import Observations
from bpfis.model.hyper import Hyper
from bpfis.model.likelihoods import row_noise
from bpfis.model.priors import RATE_STRENGTH
from bpfis.model.scores import row_scores
from bpfis.model.story import Model
from bpfis.model.structure import Structure

# Lighter tails than the product's, so that every statistic has a variance.
SHAPE, RATE = 4.0, 1.5
PI1, PI2 = 0.6, 0.35
USERS, ITEMS = 6, 5
REPEATS, SWEEPS, LIMIT = 120, 2, 4.0


@pytest.fixture(autouse=True)
def light_tails(monkeypatch):
    monkeypatch.setattr(refine, "SHAPE", SHAPE)
    monkeypatch.setattr(refine, "RATE", RATE)


class Joint:
    def __init__(self, learn, groups=1, **structure):
        self.structure = Structure(k=2, population=True, **structure)
        self.design = design = rich_design(USERS, ITEMS, seeded(0), user_gated=True)
        places = torch.cartesian_prod(torch.arange(USERS), torch.arange(ITEMS))
        self.rows = Observations.of(
            design, *places[torch.arange(len(places)) % 3 > 0].T.contiguous()
        )
        self.batch = make_batch(design, self.rows, self.structure.orders)
        self.rates, self.groups = Rates(torch.tensor([PI1]), PI2, learn), groups

    def draw(self, random):
        """A guide that is certain of one draw from the prior, and ratings from that draw."""

        def tensor(array):
            return torch.tensor(array, dtype=torch.float32)

        def beta(mean, shape):
            rate = random.beta(RATE_STRENGTH * mean, RATE_STRENGTH * (1 - mean), shape)
            return tensor(rate).clamp(1e-6, 1 - 1e-6)

        design, keys, rates = self.design, self.batch.keys, self.rates
        hyper = Hyper.start(self.structure, design, rates.pi1, PI2, self.groups)
        hyper.offset = tensor(random.normal())
        hyper.log_noise = tensor(random.gamma(SHAPE, 1 / RATE)).log() / -2
        for name, loc in hyper.loc.items():
            hyper.scale[name] = tensor(random.gamma(SHAPE, 1 / RATE, loc.shape)).rsqrt()
            hyper.loc[name] = hyper.scale[name] * tensor(random.normal(size=loc.shape))
        hyper.gate_rate = beta(PI1, (self.groups, 4 if self.groups > 1 else rates.slots("gate", 4)))
        hyper.coin_rate = {o: beta(PI2, rates.slots(f"coin{o}", 4)) for o in hyper.coin_rate}
        if self.groups > 1:
            share = random.dirichlet(np.ones(self.groups))
            hyper.group_share = tensor(share)
            hyper.membership = tensor(random.multinomial(1, share, USERS))

        tables = {}
        for name, (space, width) in self.structure.sites.items():
            size = len(keys[space])
            if width:
                loc, scale = hyper.slab(design, name, space, keys[space])
                value = loc + scale * tensor(random.normal(size=(size, width)))
                tables[name] = torch.stack([value, torch.full_like(value, -40)], 1)
            else:
                on = tensor(random.random(size)) < hyper.rate(design, name, keys[space])
                tables[name] = torch.where(on, 40.0, -40.0)
        spaces = {space: keys[space] for space in self.structure.spaces}
        guide = Guide(Model(self.structure, design, hyper), spaces, tables)
        score = row_scores(self.structure, self.batch, guide.mean(keys))
        log_noise = row_noise(self.batch, guide.mean(keys), hyper.log_noise)
        return guide, score + log_noise.exp() * tensor(random.normal(size=len(score)))

    def statistics(self, guide, response):
        hyper, keys = guide.model.hyper, self.batch.keys
        values = guide.mean(keys)
        log_noise = row_noise(self.batch, values, hyper.log_noise)
        error = (response - row_scores(self.structure, self.batch, values)) / log_noise.exp()
        found = {"error": error.square().mean().log(), "mean error": error.mean().square()}
        found |= {"noise": hyper.log_noise, "offset": hyper.offset**2}
        found["share"] = hyper.group_share.square().sum()
        for name, (space, width) in self.structure.sites.items():
            value = values[name]
            if width:
                loc, scale = hyper.slab(self.design, name, space, keys[space])
                found[name] = ((value - loc) / scale).square().mean()
                found[f"{name} size"] = value.abs().mean()
                found[f"{name} loc"] = (hyper.loc[name] / hyper.scale[name]).square().mean()
                found[f"{name} scale"] = hyper.scale[name].log().mean()
            else:
                rate = hyper.gate_rate if name == "gate" else hyper.coin_rate[int(name[-1])]
                found[name] = value.mean()
                found |= {f"{name} rate": rate.mean(), f"{name} spread": rate.var(unbiased=False)}
                if name != "gate" or self.groups == 1:
                    gap = value - hyper.rate(self.design, name, keys[space])
                    found[f"{name} gap"] = gap.square().mean()
        return found

    def drifts(self):
        """How far the sweeps move each statistic, in standard errors."""
        random, changes = np.random.default_rng(0), []
        for repeat in range(REPEATS):
            guide, response = self.draw(random)
            before = self.statistics(guide, response)
            rows = replace(self.rows, response=response)
            sampler = refine.FullSampler(guide, rows, self.rates, seeded(repeat))
            for _ in range(SWEEPS):
                sampler.sweep()
            after = self.statistics(sampler.snapshot(), response)
            changes.append([float(after[name] - before[name]) for name in before])
        error = np.std(changes, 0) / REPEATS**0.5 + 1e-9
        return dict(zip(before, (np.mean(changes, 0) / error).round(1).tolist(), strict=True))


CASES = {
    "weak, with triples": {"learn": "overall", "order": 3},
    "none, a rate for each feature": {"learn": "feature", "heredity": RULES["none"]},
    "weak, with each user's own noise": {"learn": "overall", "user_noise": True},
    "strong, in groups": {"learn": "overall", "heredity": RULES["strong"], "groups": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_sweeps_keep_the_joint_distribution(case):
    drifts = Joint(**CASES[case]).drifts()
    assert not {name: drift for name, drift in drifts.items() if not abs(drift) < LIMIT}


@pytest.mark.parametrize("mistake", ["spread", "shape"])
def test_the_test_catches_a_wrong_conditional(monkeypatch, mistake):
    if mistake == "spread":
        normal = noise.normal
        monkeypatch.setattr(noise, "normal", lambda *arguments: 1.2 * normal(*arguments))
    else:
        monkeypatch.setattr(refine, "SHAPE", SHAPE + 1)
    assert max(map(abs, Joint("overall").drifts().values())) > LIMIT


@pytest.mark.parametrize("case", CASES)
def test_the_running_scores_stay_those_of_the_state(case):
    joint = Joint(**CASES[case])
    guide, response = joint.draw(np.random.default_rng(1))
    rows = replace(joint.rows, response=response)
    sampler = refine.FullSampler(guide, rows, joint.rates, seeded(0))
    for _ in range(10):
        sampler.sweep()
    expected = row_scores(joint.structure, joint.batch, sampler.snapshot().mean(joint.batch.keys))
    assert_close(sampler.users.score[:, 0], expected, atol=1e-3, rtol=1e-3)
