"""Full Bayes for ratings: blocked Gibbs over the shared weights, their priors and the noise.

The score is linear in any one vector given the rest, so each has a Normal conditional.
"""

from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from bpfis.inference import noise
from bpfis.inference.conjugate import Rates
from bpfis.inference.gibbs import UserSampler
from bpfis.inference.guide import Guide
from bpfis.inference.regression import factor, unwhiten, whiten
from bpfis.inference.schedule import Schedule
from bpfis.model.batch import make_batch
from bpfis.model.design import Observations
from bpfis.model.hyper import fields_of
from bpfis.model.likelihoods import row_noise
from bpfis.model.matrix import Sparse, take
from bpfis.model.scores import embeddings, side_vectors, term_gates
from bpfis.model.story import Model

# For each field and dimension: precision ~ Gamma(SHAPE, RATE), mean ~ Normal(0, 1 / precision).
# The noise's precision has the same Gamma, and the offset is Normal(0, 1).
SHAPE, RATE = 1.0, 0.02
# A stored draw is a guide with no spread: this is its log-scale, and the size of its evidence.
CERTAIN = 30.0
DRAWS = 50


class FullSampler:
    """One chain over everything, started from a guide."""

    def __init__(
        self, guide: Guide, rows: Observations, rates: Rates, generator: torch.Generator
    ) -> None:
        old = guide.model
        self.model = Model(replace(old.structure, pooled=False), old.design, deepcopy(old.hyper))
        self.rates, self.generator = rates, generator
        self.batch = batch = make_batch(old.design, rows, old.structure.orders)
        assert batch.response is not None
        self.response = batch.response
        values = guide.draws(batch.keys, generator.initial_seed(), rows.user.new_zeros(1))
        self.users = UserSampler(old, batch, values, [self.model.hyper], generator)
        self.by_feature = Schedule(batch.cells, batch.cell_feature.columns.long(), batch.terms)
        self.item_of_row = batch.item.columns.long()
        # (side features, rows) for the items' side, then for the users'.
        self.side_rows = [
            batch.item_side.take(self.item_of_row).T,
            batch.query_side.take(batch.query.columns.long()).T,
        ]

    def sweep(self, warming: bool = False) -> None:
        users, hyper = self.users, self.model.hyper
        users.sweep(warming)
        # With its one chain squeezed out. The tables are views, and are changed in place.
        self.values = {n: v[:, 0] if v.ndim > 1 else v for n, v in users.values.items()}
        # Errors and slopes are divided by the user's own noise, so that one precision serves.
        own = row_noise(self.batch, self.values, torch.zeros_like(self.response))
        self.trust = (-own).exp()[:, None]
        self.error = (self.response - users.score[:, 0]) * self.trust[:, 0]
        self.precision = (-2 * hyper.log_noise).exp()
        self._draw_items()
        self._draw_sides()
        self._draw_features()
        self._draw_offset_and_noise()
        self._draw_slabs()
        self._draw_rates()
        users.values["offset"] = hyper.offset
        users.set_priors([hyper])
        users.refresh(self.response[:, None] - self.error[:, None] / self.trust)

    def _slab(self, name: str) -> tuple[Tensor, Tensor]:
        space = self.model.structure.sites[name].space
        keys = self.batch.keys[space]
        loc, scale = self.model.hyper.slab(self.model.design, name, space, keys)
        return loc.expand(len(keys), -1), (scale**-2).expand(len(keys), -1)

    def _slopes(self, of_items: bool) -> Tensor:
        """(rows, width): the slope of the score in the item's vector, or in the user's."""
        batch, values = self.batch, self.values
        user, item = side_vectors(batch, values)
        gated = batch.cell_feature @ values["feature"]
        gated = gated * values["gate"][:, None] if "gate" in values else gated
        slopes = (batch.cells @ gated).add_(batch.query @ user if of_items else batch.item @ item)
        slopes[:, 0] = 1
        return slopes.mul_(self.trust)

    def _draw_items(self) -> None:
        """All the items at once, a dimension at a time: most have too few rows to repay a solve."""
        table, item = self.values["item"], self.item_of_row
        slopes = self._slopes(of_items=True)
        loc, prior = self._slab("item")
        precision = self.precision * (self.batch.item.T @ slopes.square()) + prior
        drift = prior * (loc - table) + noise.normal(table, self.generator) * precision.sqrt()
        changes = []
        for slope, pull, total in zip(slopes.T.contiguous(), drift.T, precision.T, strict=True):
            data = torch.zeros_like(pull).index_add_(0, item, slope * self.error)
            changes.append((self.precision * data + pull) / total)
            self.error.addcmul_(slope, take(changes[-1], item), value=-1)
        table += torch.stack(changes, 1)

    def _regress(
        self, vector: Tensor, row: Tensor, design: Tensor, loc: Tensor, prior: Tensor
    ) -> Tensor:
        """Redraw one vector, whose slope in the given rows is `design`."""
        error = take(self.error, row)
        lower = factor(self.precision * (design.T @ design), prior)
        pull = whiten(lower, self.precision * (error @ design) + prior * (loc - vector))
        change = unwhiten(lower, pull + noise.normal(vector, self.generator))
        self.error.index_copy_(0, row, error - design @ change)
        return vector + change

    def _draw_sides(self) -> None:
        table, (loc, prior) = self.values["side"], self._slab("side")
        for of_items, rows in zip((True, False), self.side_rows, strict=True):
            if not rows.entries:
                continue
            slopes, starts = self._slopes(of_items), rows.starts.tolist()
            columns, weights = rows.columns.long(), rows.weights[:, None]
            for side in rows.lengths.nonzero()[:, 0].tolist():
                span = slice(starts[side], starts[side + 1])
                design = take(slopes, columns[span]) * weights[span]
                table[side] = self._regress(
                    table[side], columns[span], design, loc[side], prior[side]
                )

    def _draw_features(self) -> None:
        """A feature at a time, with all its weights in one block."""
        batch, values, schedule = self.batch, self.values, self.by_feature
        structure = self.model.structure
        names = [name for name, site in structure.sites.items() if site.space == "feature"]
        loc, prior = (torch.cat(parts, 1) for parts in zip(*map(self._slab, names), strict=True))
        user, item = side_vectors(batch, values)
        anchor = (batch.query @ user).add_(batch.item @ item)
        anchor[:, 0] = 1
        strength = schedule.value
        if "gate" in values:
            strength = (
                strength * take(take(values["gate"], schedule.order), schedule.variable)[:, None]
            )
        feature_at = batch.cell_feature.columns[schedule.order]
        link_gates = {}
        for order, term in schedule.link_term.items():
            gates = term_gates(structure, batch, values, order)
            link_gates[order] = (
                take(gates, term) if isinstance(gates, Tensor) else torch.ones_like(term)
            )

        for feature, colour in enumerate(schedule.colours):
            designs = {"feature": take(anchor, colour.row).mul_(strength[colour.entries])}
            designs["population"] = schedule.value[colour.entries]
            if "triple" in names:
                designs["triple"] = anchor.new_zeros(len(colour.row), structure.k)
            for order, links in colour.links.items():
                table = embeddings(values, order).contiguous()
                partners = [take(table, take(feature_at, other)) for other in links.others]
                slope = links.entries @ (
                    reduce(mul, partners) * link_gates[order][links.span, None]
                )
                embeddings(designs, order).add_(slope)
            design = torch.cat([designs[n] for n in names], 1) if names[1:] else designs["feature"]
            design = design.mul_(take(self.trust, colour.row))
            vector = torch.cat([values[name][feature] for name in names])
            vector = self._regress(vector, colour.row, design, loc[feature], prior[feature])
            widths = [structure.sites[name].width for name in names]
            for name, part in zip(names, vector.split(widths), strict=True):
                values[name][feature] = part

    def _draw_offset_and_noise(self) -> None:
        hyper, rows = self.model.hyper, len(self.error)
        trust = self.trust[:, 0]
        precision = self.precision * (trust @ trust) + 1
        change = (self.precision * (trust @ self.error) - hyper.offset) / precision
        change = change + noise.normal(change, self.generator) * precision.rsqrt()
        hyper.offset = hyper.offset + change
        self.error -= change * trust
        draw = noise.gamma(torch.full_like(change, SHAPE + rows / 2), self.generator)
        hyper.log_noise = -0.5 * (draw / (RATE + self.error.square().sum() / 2)).log()

    def _draw_slabs(self) -> None:
        hyper = self.model.hyper
        for name in hyper.loc:
            space, table = self.model.structure.sites[name].space, self.values[name]
            field = fields_of(self.model.design, space, self.batch.keys[space])
            moments = torch.stack([torch.ones_like(table), table, table.square()], 1)
            count, total, squares = (Sparse.pick(field, len(hyper.loc[name])).T @ moments).unbind(1)
            spread = (squares - total.square() / (count + 1)).clamp_min(0)
            precision = noise.gamma(SHAPE + count / 2, self.generator) / (RATE + spread / 2)
            shake = noise.normal(total, self.generator) * ((count + 1) * precision).rsqrt()
            hyper.loc[name], hyper.scale[name] = total / (count + 1) + shake, precision.rsqrt()

    def _draw_rates(self) -> None:
        hyper, users, size = self.model.hyper, self.users, self.model.design.features
        if users.grouped:
            group = users.group[:, 0]
            slot = group[users.cell_user.columns] * size + users.cell_code
            hyper.gate_rate = self._beta("gate", slot, self.values["gate"], (hyper.groups, size))
            free = group
            if self.model.design.segment is not None:
                free = group[self.model.design.segment[self.batch.keys["user"]] < 0]
            sizes = noise.gamma(free.bincount(minlength=hyper.groups) + 1.0, self.generator)
            hyper.group_share = sizes / sizes.sum()
            hyper.membership = hyper.membership.index_copy(
                0, self.batch.keys["user"], users.membership[:, 0]
            )
        if not self.rates.learn:
            return
        if not users.grouped and "gate" in self.values:
            slots = self.rates.slots("gate", size)
            slot = users.cell_code % slots
            hyper.gate_rate = self._beta("gate", slot, self.values["gate"], (1, slots))
        for order in self.model.structure.orders if self.model.structure.has_coins else ():
            # Coins that their parents overrule say nothing of the rate and would only slow the
            # chain, so the rate is drawn without them and they are then drawn afresh.
            name = f"coin{order}"
            slots, coins = self.rates.slots(name, size), self.values[name]
            slot = self.batch.keys[f"term{order}"] % slots
            heeded = users.coin_slopes(order)[:, 0] > 0
            hyper.coin_rate[order] = self._beta(name, slot[heeded], coins[heeded], (slots,))
            fresh = noise.uniform(coins, self.generator) < hyper.coin_rate[order][slot]
            coins.copy_(torch.where(heeded, coins, fresh))

    def _beta(self, name: str, slot: Tensor, on: Tensor, shape: tuple[int, ...]) -> Tensor:
        slots = reduce(mul, shape)
        selected = slot.bincount(on, slots).float().view(shape)
        count = slot.bincount(None, slots).view(shape)
        prior_on, prior_off = self.rates.pseudo_counts(name)
        return noise.beta(selected + prior_on, count - selected + prior_off, self.generator)

    def snapshot(self) -> Guide:
        """The present state, as a guide that is certain of it."""
        structure, tables = self.model.structure, {}
        for name, site in structure.sites.items():
            value = self.users.values[name][:, 0]
            if site.width:
                tables[name] = torch.stack([value, torch.full_like(value, -CERTAIN)], 1)
            else:
                tables[name] = (2 * value - 1) * CERTAIN
        keys = {space: self.batch.keys[space] for space in structure.spaces}
        return Guide(replace(self.model, hyper=deepcopy(self.model.hyper)), keys, tables)


def kept_sweeps(sweeps: int) -> tuple[int, set[int]]:
    """The length of the warm-up, and the sweeps whose state is kept."""
    warm_up = sweeps // 5
    return warm_up, {sweeps - 1 - (sweeps - warm_up) * draw // DRAWS for draw in range(DRAWS)}
