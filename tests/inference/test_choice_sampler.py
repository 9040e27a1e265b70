"""The sampler for choice sets, against the literal model and against quadrature."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from offers import survey
from pyro import poutine
from scipy import special

import bpfis
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.loops import sets as loops
from bpfis.inference.mcmc.samplers import of_everything, of_users
from bpfis.inference.mcmc.target import Target
from bpfis.model.literal import Story, literal_model
from bpfis.model.priors import LOADING_PRIOR, ScalePrior
from bpfis.model.sparse.batch import make_batch

pytestmark = pytest.mark.slow


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([1.0, 30.0]))
def test_the_gain_of_a_change_is_that_of_the_log_likelihood(seed, size):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 5, 6)
    starts, of_row = np.append(0, lengths.cumsum()), np.arange(6).repeat(lengths)
    chosen = (random.random(len(of_row)) < 0.4).astype("f4")
    picks, score = (
        np.bincount(of_row, chosen),
        (size * random.normal(size=len(of_row))).astype("f4"),
    )
    parts = starts.astype("i4"), of_row.astype("i4"), chosen, picks.astype("f4")
    sets = loops.Sets(*parts, score.copy(), np.zeros(len(score)))
    loops.refresh(sets, 0, 6)
    rows, block = np.flatnonzero(random.random(len(score)) < 0.6), loops.Block.of(len(score), 1)
    block.rows[: len(rows)], block.change[: len(rows)] = rows, size * random.normal(size=len(rows))
    after = score.astype(float)
    after[rows] += block.change[: len(rows)]

    def log_likelihood(x):
        return chosen @ np.concatenate([special.log_softmax(s) for s in np.split(x, starts[1:-1])])

    wanted = log_likelihood(after) - log_likelihood(score.astype(float))
    assert loops.gain(sets, block, len(rows)) == pytest.approx(wanted, abs=1e-4 * size)


class World:
    """A tiny design, on which the literal model draws everything and the sampler goes on."""

    def __init__(self, heredity="weak", items=0, none="blank"):
        rows = survey(5, 4, none=none, items=items)
        model = bpfis.Recommender(k=2, heredity=heredity, sweeps=5, progress=False)
        posterior = model.fit(rows, choice_set="task")._fit.posterior
        self.model, self.rows, design = posterior.model, posterior.rows, posterior.design
        self.batch = make_batch(design, self.rows, range(2, 3))
        self.values = posterior.draws(self.batch.keys, [0])
        self.attribute = design.gated_field.clone()
        self.attribute[design.attributes.none] = -1
        self.items = design.items * bool(items)

    def scale(self, name, count):
        system = self.model.system
        floor, centre, strength = ScalePrior.of(system, system.weights[name])
        drawn = centre * (strength / torch.distributions.Chi2(strength).sample((200,))).sqrt()
        return drawn[drawn >= floor][:count]

    def draw(self):
        """The sampler's values, the literal scores, the batch with its choices, and the trace."""
        batch, size = self.batch, self.batch.features
        centre, strength, cap = LOADING_PRIOR
        drawn = centre * (strength / torch.distributions.Chi2(strength).sample((50,))).sqrt()
        spread = float(drawn[drawn <= cap][0])
        scale = self.scale("personal_weight", size)[self.model.design.gated_field] * spread / 0.33
        pair_scale = self.scale("personal_pair_weight", 1)
        story = Story(5, self.items, 2, heredity=self.model.system.heredity, slab="attendance")
        story = replace(story, likelihood="logit", weight_scale=scale, pair_scale=pair_scale)
        story = replace(story, loading_scale=spread)
        prior_scale = self.values["feature/scale"][:, 0].clone()
        prior_scale[:, 1:] = story.loading_scale
        given = story, self.rows.user, self.rows.item, batch.entries("features").dense
        keywords = {"attribute": self.attribute, "choice_set": batch.sets.columns}
        trace = poutine.trace(literal_model).get_trace(*given, **keywords)
        x = {name: node.get("value") for name, node in trace.nodes.items()}
        first, second = torch.combinations(torch.arange(size), 2).T
        pair = torch.searchsorted(first * size + second, batch.keys["pairs"])
        cell = batch.keys["pair_cells"] // size**2, pair[batch.cells[2].set_of]
        on = self.attribute < 0
        values = {
            "gate": torch.where(on, 1.0, x["selected"][:, self.attribute]).flatten(),
            "gate/rate": torch.where(on, 1.0, x["rate"][self.attribute])[:, None],
            "feature": torch.cat([x["mean"][:, None], x["embedding"]], 1),
            "feature/scale": prior_scale,
            "user": torch.cat([torch.zeros(5, 1), x["user_embedding"]], 1),
            "personal_weight": x["weight"] - x["mean"] - x["user_embedding"] @ x["embedding"].T,
            "personal_weight/scale": scale[:, None],
            "coin2": x["pair_coin"][cell],
            "used2": x["pair_used"][cell],
            "used2/rate": torch.cat([x["pair_rate"][pair], torch.zeros(1)]),
            "pair_weight": x["pair_mean"][pair, None],
            "personal_pair_weight": (x["pair_weight"] - x["pair_mean"])[cell][:, None],
            "personal_pair_weight/scale": pair_scale[:, None],
        }
        values["personal_weight"] = values["personal_weight"].reshape(-1, 1)
        if self.items:
            values["item"] = torch.cat([x["item_bias"][:, None], x["item_embedding"]], 1)
            values["item/scale"] = torch.tensor([[story.bias_scale, *[story.id_scale] * 2]])
        values = self.values | {n: v[:, None] for n, v in values.items() if n in self.values}
        chosen = torch.zeros(len(batch)).index_fill_(0, x["rating"], 1)
        return values, x["_RETURN"], replace(batch, response=chosen), trace


@pytest.mark.parametrize(("heredity", "items"), [("weak", 0), ("none", 4)])
def test_scores_and_choices_are_those_of_the_literal_model(heredity, items):
    world = World(heredity, items)
    for seed in range(10):
        pyro.set_rng_seed(seed)
        values, score, batch, trace = world.draw()
        ours = world.model.system.score(batch, values)
        assert torch.allclose(ours[:, 0], score, atol=1e-4)
        literal = trace.nodes["rating"]["fn"].log_prob(trace.nodes["rating"]["value"]).sum()
        found = world.model.system.likelihood.log_prob(batch, ours, {}).sum()
        assert float(found) == pytest.approx(float(literal), abs=1e-3)


def _drift(world, draws, wrong=False):
    """In standard errors: how far some sweeps move each statistic from a draw of the joint."""

    def statistics(target, state):
        x, scope = state.values, target.scope(state)
        own = x["personal_weight"].view(5, -1) / x["personal_weight/scale"].flatten()
        found = {
            n: x[n].square().mean() for n in target.system.weights if n not in ("user", "side")
        }
        found |= {n: x[n].mean() for n in (*target.system.selections, "gate/rate")}
        found |= {n: x[n].log().mean() for n in x if n.startswith("personal") and "scale" in n}
        found["loadings"] = x["feature/scale"][..., 1:].log().mean()
        found["fit"] = target.likelihood.log_prob(target.batch, state.score, {}).sum()
        found["user"], found["own"] = x["user"][..., 1:].square().mean(), own.square().mean()
        found["pairs"], found["used2/rate"] = scope.selection(2).mean(), x["used2/rate"][:-1].mean()
        return found

    moves = []
    for seed in range(draws):
        pyro.set_rng_seed(seed)
        values, _, batch, _ = world.draw()
        target = Target(world.model, batch)
        sampled = (
            Target(world.model, replace(batch, response=2 * batch.response)) if wrong else target
        )
        # The literal model gives items a fixed prior.
        kernels = [x for x in of_everything(sampled) if type(x).__name__ != "Scales"]
        chain = Chain(sampled, kernels, values, (seed,))
        before = statistics(target, chain.state)
        chain.run(2)
        assert torch.allclose(chain.state.score, target.start(chain.state.values).score, atol=1e-3)
        after = statistics(target, chain.state)
        moves.append([float(after[name] - before[name]) for name in before])
    moves = np.array(moves)
    return dict(zip(before, moves.mean(0) / moves.std(0) * draws**0.5, strict=True))


@pytest.mark.parametrize(("heredity", "items"), [("weak", 0), ("strong", 4)])
def test_sweeps_keep_the_joint_distribution_of_the_literal_model(heredity, items):
    drift = _drift(World(heredity, items), 1200)
    assert all(abs(x) < 3.5 for x in drift.values()), drift


def test_a_sampler_that_counts_each_choice_twice_does_not():
    assert max(map(abs, _drift(World(), 300, wrong=True).values())) > 5


def test_a_users_gate_and_part_worth_are_those_of_quadrature():
    rows = survey(3, 10)[["respondent", "task", "chosen", "zoom"]]
    model = bpfis.Recommender(k=1, sweeps=5, progress=False).fit(rows, choice_set="task")
    posterior, chains = model._fit.posterior, 200
    batch = make_batch(posterior.design, posterior.rows, range(2, 3))
    values = posterior.draws(batch.keys, [0] * chains)
    values["feature"] = torch.tensor([1.5, 0.8]).expand(1, chains, 2)
    values["personal_weight/scale"] = torch.full((1, chains, 1), 0.6)
    values["gate/rate"] = torch.full((1, chains, 1), 0.7)
    target, seen = Target(posterior.model, batch), []
    chain = Chain(target, of_users(target), values, (0,))
    chain.warm_up(10)
    chain.run(30, lambda chain: seen.append(chain.state.values))
    gate = torch.cat([x["gate"] for x in seen], 1)
    worth = torch.cat(
        [1.5 + 0.8 * x["user"][..., 1] + x["personal_weight"][..., 0] for x in seen], 1
    )

    grid = np.linspace(-4, 7, 1101)  # the prior of a whole weight is Normal(1.5, 1)
    for user, own in rows.groupby("respondent"):
        x, chosen = (own[name].to_numpy().reshape(-1, 3) for name in ("zoom", "chosen"))
        logs = (special.log_softmax(grid[:, None, None] * x, 2) * chosen).sum((1, 2))
        on = 0.7 * np.exp(logs - (grid - 1.5) ** 2 / 2) * 0.01 / np.sqrt(2 * np.pi)
        total = on.sum() + 0.3 * 3.0**-10
        assert float(gate[user].mean()) == pytest.approx(on.sum() / total, abs=0.03)
        assert float((gate * worth)[user].mean()) == pytest.approx(on @ grid / total, abs=0.06)
