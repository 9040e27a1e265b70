"""A Gibbs sampler for each user's selections, vectorised over users and chains.

Given the shared weights, users are independent. A sweep redraws each user's vector, then their
gates and their coins, a colour at a time. Every state tensor has chains in dimension 1, and
each chain may be conditioned on different shared weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from bpfis.inference import noise
from bpfis.inference.conjugate import group_evidence
from bpfis.inference.schedule import Colour, Schedule
from bpfis.inference.user_vectors import UserVectors
from bpfis.model.batch import Batch
from bpfis.model.hyper import Hyper, logit
from bpfis.model.likelihoods import gain, log_normaliser
from bpfis.model.matrix import Sparse, take
from bpfis.model.scores import Values, row_scores, side_vectors, term_weights
from bpfis.model.story import Model

# How much is added to the log of the noise when warm-up begins.
FIRST_BLUR = 1.0


def can_sample(model: Model) -> bool:
    """Whether the score is a plain FM's, and each user's selections are theirs alone."""
    structure = model.structure
    return (
        model.network is None
        and model.design.owner is None
        and structure.item_ids
        and not structure.own_order
    )


class UserSampler:
    def __init__(
        self,
        model: Model,
        batch: Batch,
        values: Values,
        hypers: Sequence[Hyper],
        generator: torch.Generator,
    ) -> None:
        """`batch` lists every order's terms. `values` start the chains, and each has a hyper."""
        self.structure = replace(model.structure, pooled=False)
        self.design, self.batch, self.generator = model.design, batch, generator
        self.values = dict(values)
        self.chains = len(hypers)
        self.vectors = UserVectors(self.structure.likelihood, batch, generator)
        size = max(self.design.features, 1)
        cell_user = torch.searchsorted(batch.keys["user"], batch.keys["cell"] // size)
        self.cell_user = Sparse.pick(cell_user, len(batch.keys["user"]))
        self.cell_code = batch.keys["cell"] % size
        self.schedules = {"gate": Schedule(batch.cells, terms=batch.terms)}
        self.entry_cell = self.schedules["gate"].order[self.schedules["gate"].variable]
        self.user_of = {"gate": cell_user}
        self.rates: Values = {}  # each selection's prior probability
        self.evidence: Values = {}  # each one's log Bayes factor when it was last drawn
        self.grouped = hypers[0].groups > 1
        self.set_priors(hypers)
        for order in self.structure.orders if self.structure.has_coins else ():
            name = f"coin{order}"
            self.schedules[name] = Schedule(batch.terms[order].entries)
            self.user_of[name] = cell_user[batch.terms[order].parents[0]]
            if model.structure.pooled:
                blank = self.rates[name].expand(len(batch.terms[order].set_of), -1)
                self.values[name] = (noise.uniform(blank, generator) < blank).float()
        assert batch.response is not None
        self.responses = {n: batch.response[of.row, None] for n, of in self.schedules.items()}
        self.refresh()

    def set_priors(self, hypers: Sequence[Hyper]) -> None:
        keys = self.batch.keys
        self.priors = {
            name: (
                torch.cat([h.loc[name] for h in hypers]),
                torch.cat([h.scale[name] for h in hypers]),
            )
            for name, site in self.structure.sites.items()
            if site.space == "user"
        }
        self.vectors.set_prior(*self.priors["user"])
        self.log_noise = torch.stack([hyper.log_noise for hyper in hypers])
        for name, site in self.structure.sites.items():
            if not site.width:
                rates = [hyper.rate(self.design, name, keys[site.space]) for hyper in hypers]
                self.rates[name] = torch.stack(rates, 1)
        if self.grouped:
            # (cells, chains, groups) and (users, chains, groups)
            self.group_rate = torch.stack([h.gate_rate.T[self.cell_code] for h in hypers], 1)
            members = [hyper.members(self.design, keys["user"], prior=True) for hyper in hypers]
            self.group_prior = torch.stack(members, 1).log()

    def refresh(self, score: Tensor | None = None) -> None:
        """Recompute what follows from the shared weights."""
        batch, values = self.batch, self.values
        self.score = row_scores(self.structure, batch, values) if score is None else score
        _, item = side_vectors(batch, values)
        self.item = batch.item @ item
        self.item[..., 0] = 1  # the slope of the user's bias
        self.feature = batch.cell_feature @ values["feature"]
        self._own: tuple[Tensor | None, Tensor] = None, self.score  # a cache, keyed by the vectors
        self.weights = {order: term_weights(batch, values, order) for order in batch.terms}
        # A feature's effect in a row, less the part that the user's own embedding gives it.
        anchor, gates = self.item, self.schedules["gate"]
        if batch.query_side.entries:
            anchor = anchor + batch.query @ (batch.query_side @ values["side"])
            anchor[..., 0] = 1
        piece = max((1 << 17) // anchor.shape[1:].numel(), 1)  # small enough to stay in the cache
        pieces = zip(gates.row.split(piece), self.entry_cell.split(piece), strict=True)
        self.fixed_effect = torch.cat(
            [take(anchor, row).mul_(take(self.feature, cell)).sum(-1) for row, cell in pieces]
        )

    def own_effects(self) -> Tensor:
        """(cells, chains): the part of a feature's effect that the user's own embedding gives."""
        user = self.values["user"]
        if self._own[0] is not user:
            self._own = user, (self.cell_user @ user).mul_(self.feature)[..., 1:].sum(-1)
        return self._own[1]

    def probability(self, name: str) -> Tensor:
        """Each selection's conditional probability when it was last drawn."""
        return (self.evidence[name] + logit(self.rates[name])).sigmoid()

    def settle(self) -> None:
        """Bring users who have no fit yet to where their rows put them."""
        if self.structure.likelihood != "normal":
            self._set_noise(0.0)
            self.values["user"], self.score = self.vectors.climb(
                self.values["user"], self.score, self._slopes()
            )

    def warm_up(self, sweeps: int) -> None:
        """Sweep while proposals adapt.

        Where rows say much, a wrong gate is soon locked in by its coins and the user's vector.
        So ratings begin by looking noisier than they are, and sharpen sweep by sweep.
        """
        for left in reversed(range(sweeps)):
            self.sweep(warming=True, blur=FIRST_BLUR * left / sweeps)

    def _set_noise(self, blur: float) -> None:
        log_noise = (self.log_noise + blur).expand(len(self.batch.keys["user"]), -1)
        if self.structure.user_noise:
            log_noise = log_noise + self.values["user_noise"][..., 0]
        self.vectors.set_noise(log_noise)

    def sweep(self, warming: bool = False, blur: float = 0.0) -> None:
        """Redraw everything that belongs to users. While `warming`, proposals adapt."""
        self._set_noise(blur)
        self.values["user"], self.score = self.vectors.draw(
            self.values["user"], self.score, self._slopes(), warming
        )
        if self.structure.user_noise and not blur:
            own, (loc, scale) = self.values["user_noise"][..., 0], self.priors["user_noise"]
            own = self.vectors.draw_noise(own, self.score, self.log_noise, loc.T, scale.T)
            self.values["user_noise"] = own[..., None]
            self._set_noise(0.0)
        if not self.structure.selects:
            return
        if self.grouped:
            self._draw_groups(warming)
        shift: Tensor | float = 0.0
        if self.structure.likelihood == "softmax":
            shift = self._normaliser()
        self.score = self.score + shift
        self._draw_gates()
        for order in self.structure.orders if self.structure.has_coins else ():
            self._draw_coins(order)
        self.score = self.score - shift

    def _slopes(self) -> Tensor:
        gated = (
            self.feature * self.values["gate"][..., None] if "gate" in self.values else self.feature
        )
        slopes = (self.batch.cells @ gated).add_(self.item)
        slopes[..., 0] = 1
        return slopes

    def _normaliser(self) -> Tensor:
        """Draw the auxiliary rate that turns each softmax into independent Poisson counts."""
        batch = self.batch
        assert batch.response is not None and batch.exposure is not None
        choices = (batch.query.T @ batch.response)[:, None].expand(-1, self.chains)
        rate = batch.query @ noise.gamma(choices, self.generator).log()
        return rate + batch.exposure[:, None] - log_normaliser(batch, self.score)

    def _draw_gates(self) -> None:
        gates, rule = self.schedules["gate"], self.structure.rule
        own = take(self.own_effects(), self.entry_cell)
        first_order = own.add_(self.fixed_effect).mul_(gates.value)
        # What a term gains from this parent when its other parents are all off, and all on.
        jumps = {}
        for order, weight in self.weights.items():
            none, some, every = rule.levels(self.values.get(f"coin{order}", 0.0))
            jumps[order] = [
                take((weight * step), gates.link_term[order])
                for step in (some - none, every - some)
            ]

        def change(colour: Colour, state: Tensor) -> Tensor:
            total = first_order[colour.entries]
            for order, links in colour.links.items():
                lone, joint = (jump[links.span] for jump in jumps[order])
                others = [take(state, other) for other in links.others]
                if order == 2:
                    jump = torch.lerp(lone, joint, others[0])
                else:
                    jump = lone * reduce(mul, [1 - on for on in others]) + joint * reduce(
                        mul, others
                    )
                total = total + links.entries @ jump
            return total

        self._draw("gate", change)

    def coin_slopes(self, order: int) -> Tensor:
        """(terms, chains): 1 where a term follows its coin, and 0 where its parents decide."""
        parents = [take(self.values["gate"], p) for p in self.batch.terms[order].parents]
        return self.structure.rule.select(parents, 1.0) - self.structure.rule.select(parents, 0.0)

    def _draw_coins(self, order: int) -> None:
        coins = self.schedules[f"coin{order}"]
        slope = take((self.coin_slopes(order) * self.weights[order]), coins.order)
        changes = take(slope, coins.variable).mul_(coins.value)
        self._draw(f"coin{order}", lambda colour, _: changes[colour.entries])

    def _draw(self, name: str, change: Callable[[Colour, Tensor], Tensor]) -> None:
        """Redraw a site. `change` is what each of a colour's entries adds to its row when on."""
        schedule, likelihood, score = self.schedules[name], self.structure.likelihood, self.score
        state = take(self.values[name], schedule.order)
        needed = noise.logistic(state, self.generator) - logit(self.rates[name])
        weight = take(self.vectors.weight, self.user_of[name])
        needed = take(needed.div_(weight), schedule.order)
        was = take(state, schedule.variable)
        response = self.responses[name]
        gains = [state[:0]]
        for colour in schedule.colours:
            step = change(colour, state)
            off = take(score, colour.row).addcmul_(was[colour.entries], step, value=-1)
            gains.append(colour.total @ gain(likelihood, response[colour.entries], off, step))
            now = state[colour.variables].copy_(gains[-1] > needed[colour.variables])
            score.index_copy_(0, colour.row, off.addcmul_(take(now, colour.variable), step))
        self.values[name] = take(state, schedule.place)
        self.evidence[name] = take(torch.cat(gains), schedule.place) * weight

    def _draw_groups(self, warming: bool) -> None:
        """Redraw each user's group, by two moves.

        A group drawn given the gates hardly ever changes, because weakly informed gates copy
        the group that they were drawn under. So we first propose a group and all its gates
        together, from the evidence that warm-up found, and accept by the exact likelihood.
        """
        of_user, gate = self.cell_user, self.values["gate"]
        if "gate" in self.evidence:
            if warming or not hasattr(self, "guess"):
                latest = self.evidence["gate"].clamp(-8, 8)
                self.guess: Tensor = (getattr(self, "guess", latest) + latest) / 2
            marginal = of_user.T @ group_evidence(self.guess[..., None], self.group_rate)
            group = noise.categorical(self.group_prior + marginal, self.generator)
            odds = logit(self._rates_under(group)) + self.guess
            proposed = (noise.logistic(odds, self.generator) < odds).float()
            score = row_scores(self.structure, self.batch, self.values | {"gate": proposed})
            ratio = self.vectors.likelihood_gain(self.score, score)
            ratio = ratio - of_user.T @ (self.guess * (proposed - gate))
            accepted = noise.uniform(ratio, self.generator).log() < ratio
            gate = self.values["gate"] = torch.where(accepted[of_user.columns], proposed, gate)
            self.score = torch.where(accepted[self.vectors.of_row.columns], score, self.score)
        likely = torch.where(gate[..., None] > 0, self.group_rate, 1 - self.group_rate).log()
        logits = self.group_prior + of_user.T @ likely
        self.membership, self.group = logits.softmax(-1), noise.categorical(logits, self.generator)
        self.rates["gate"] = self._rates_under(self.group)

    def _rates_under(self, group: Tensor) -> Tensor:
        return self.group_rate.gather(2, group[self.cell_user.columns][..., None])[..., 0]
