"""What choices from the catalogue say of their users, under the personal slab.

A cell's evidence is the count that was chosen against the count that was expected. Both are exact,
over a grid of items. How cells and the user's vector stand in for each other is estimated from
items that are drawn as the user would choose them. Each step is then a Newton step.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.structured.conditional import FAINT, CellFit, Conditional, Joint
from bpfis.inference.structured.evidence import Weighed
from bpfis.inference.structured.layout import CellList, Padding
from bpfis.inference.structured.responses import Apart
from bpfis.model.generative import Model
from bpfis.model.sparse.alternatives import Proposal, queries_of
from bpfis.model.sparse.batch import GridItems, GridQueries
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse, constant, take
from bpfis.model.terms import ids
from bpfis.model.terms.grid import vectors_by_level
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import Scope, Values

CATALOGUE = 4096  # alternatives in the grid, beside the users' own items
# Those drawn for a user's curvature. Its error must be small beside the prior's, or steps diverge.
DRAWN_A_CHOICE, FEWEST_DRAWN, MOST_DRAWN = 4, 256, 4096
HELD_SETS = 12  # for each user. Others that are on stay out of the score.
LEAST_LEFT = 0.5  # of the curvature of one of those, beyond what its features explain
# The most that a step moves a user's scores, as a root mean square over what they would choose.
MOST_MOVE = 1.0
NODES = np.polynomial.hermite_e.hermegauss(5)


class ChosenItems:
    """It has one chain. It holds the vectors and the effects at which it takes the slopes."""

    def __init__(
        self, model: Model, chosen: Observations, counts: Tensor, rng: torch.Generator
    ) -> None:
        """`chosen` are sorted by user. Alternatives are drawn by the items' `counts`."""
        design, system = model.design, model.system
        self.model, self.apart = model, dict[str, Apart]()
        self.item: Tensor | None = None  # the table that the grid was last scored for
        (queries, query), proposal = queries_of(chosen), Proposal.by_popularity(counts)
        drawn = torch.cat([chosen.item, proposal.draw(1, CATALOGUE, rng)[0]])
        items, item = GridItems.among(design, drawn, system.orders)
        item = item[: len(chosen)]
        self.exposure = -proposal.reach(CATALOGUE)[items.items].log().index_fill_(0, item, 0.0)
        self.grid = GridQueries(design, queries, system.orders).against(items)
        self.batch = self.grid.rows(query, item)
        self.user, self.context = self.grid.sums["users"], queries.gated.dense
        ones = torch.ones(len(chosen), device=item.device)
        self.chosen = ones.new_zeros(len(queries), len(items.items)).index_put_(
            (query, item), ones, True
        )
        self.queries = Padding.of(self.user.columns.long(), self.user.width)
        self.made = self.chosen.sum(1, keepdim=True)
        most = int((self.user.T @ self.made).max())
        self.drawn = min(max(DRAWN_A_CHOICE * most, FEWEST_DRAWN), MOST_DRAWN)
        self.counts, self.total = (self.by_cell(self.chosen, power) for power in (0, 1))
        self.layout = CellList(self.batch, self.counts[:, 0])

        # Each set's features among those of an item and a context, then a 1.
        sets = [self.grid.members[order] for order in system.orders]
        padded = (pad(x, (0, 0, 0, 3 - len(x)), value=design.features) for x in sets)
        self.members = torch.cat([item.new_zeros(3, 0), *padded], 1).T

    def start(self, values: Values) -> None:
        """From every site's mean."""
        scope = self.model.system.scope(self.batch, values)
        self.vector = values["user"][:, 0, 1:]
        each = (
            effects(self.model.system.terms, scope, order)[0] * scope.selection(order)
            for order in self.batch.cells
        )
        self.effect = torch.cat(list(each))
        self.promise = 0 * self._by_user(self.effect)[1]
        self.support = self.counts[:, 0] + self.usual(values)

    def usual(self, values: Values) -> Tensor:
        """(cells,): the choices expected of a user with no taste of their own."""
        nothing = torch.zeros_like(self.vector) + values["user/loc"][:, 0, 1:]
        return self.by_cell(self.expected(values, nothing, 0 * self.effect), 0)[:, 0]

    def by_cell(self, table: Tensor, power: int) -> Tensor:
        """(cells, 1): a (queries, items) table, summed with each cell's values to a power."""
        parts, table = [], table.T.contiguous()
        for order, sets in self.grid.item_sets.items():
            sums = (sets.T.power(power) if power else sets.T.pattern) @ table
            if order in self.grid.contexts:
                context = self.grid.contexts[order]
                sums = sums * (context**power if power else context != 0)
            if order == 1 and not power:  # a context's feature is in all of its queries' rows
                sums = sums + (self.context.T != 0) * table.sum(0)
            parts.append((self.user.T @ sums.T).flatten())
        return torch.cat(parts)[:, None]

    def _by_user(self, of_cells: Tensor) -> tuple[Tensor, Tensor]:
        """(users, features) and (users, sets)."""
        users = self.user.width
        first, *rest = (x.view(users, -1) for x in of_cells[:, 0].split(self.layout.sizes))
        return first, torch.cat([first[:, :0], *rest], 1)

    def _as_cells(self, features: Tensor, sets: Tensor) -> Tensor:
        widths = [size // self.user.width for size in self.layout.sizes[1:]]
        parts = (features, *(sets.split(widths, 1) if widths else ()))
        return torch.cat([x.flatten() for x in parts])[:, None]

    def expected(self, values: Values, vector: Tensor, effect: Tensor) -> Tensor:
        """(queries, items): the choices, for these vectors and these effects of cells."""
        system, grid = self.model.system, self.grid
        if values["item"] is not self.item:
            everyone = tuple(x for x in system.terms if not any(y.gated for y in x.left))
            blank = values | {"user": torch.zeros_like(values["user"])}
            scores = replace(system, terms=everyone).score(grid, blank)
            self.item, self.base = values["item"], scores + self.exposure[:, None]
            self.vectors = vectors_by_level(system.scope(grid, values), ids.item(system.k))[
                "items"
            ][:, 0]
            held = min(HELD_SETS, len(self.members))
            self.columns = pad(torch.cat([self.vectors, grid.item_sets[1].dense], 1), (0, held))
        score = self.base.addmm(self.vectors, (self.user @ vector).T)
        for (order, sets), part in zip(
            grid.item_sets.items(), effect.split(self.layout.sizes), strict=True
        ):
            score += sets @ (grid.own(part[:, 0], order) * grid.contexts.get(order, 1))
        return self.made * score.T.softmax(1)

    def conditional(
        self, scope: Scope, on: Tensor, scale: Tensor, rng: torch.Generator
    ) -> Conditional:
        values, features, k = scope.values, self.model.design.features, self.model.system.k
        (gates, sets), (scales, set_scales) = self._by_user(on), self._by_user(scale)
        # Sets that are on are held, then those that were lately, and then the most promising.
        effect, set_effects = self._by_user(self.effect)
        rank = 4 * sets.gt(FAINT) + 2 * set_effects.abs().gt(FAINT) + self.promise.sigmoid()
        held = rank.topk(min(HELD_SETS, rank.shape[1])).indices
        spread = (sets * set_scales).gather(1, held)
        at = torch.zeros_like(sets).scatter_(1, held, set_effects.gather(1, held))
        self.held = held
        self.at = self._as_cells(effect, at)
        expected = self.expected(values, self.vector, self.at)

        # The slopes and curvatures along the vector, every feature, and the sets that are held.
        total, first = self.total, self.by_cell(expected, 1)
        binary = all(x.values is None for x in self.grid.item_sets.values())
        second = first if binary and not self.grid.contexts else self.by_cell(expected, 2)
        share = first / take(self.user.T @ self.made, self.layout.owner)
        whole = (second - first * share).clamp_(min=0)
        self.skew = torch.where((second - first).abs() <= 1e-4 * second, 1 - 2 * share, 0)
        (slopes, set_slopes), (wholes, set_wholes) = map(self._by_user, (total - first, whole))
        gram = self._gram(expected, held, torch.cat([wholes, set_wholes.gather(1, held)], 1), rng)
        of_vector = self.user.T @ ((self.chosen - expected) @ self.vectors)
        gradient = torch.cat([of_vector, slopes, set_slopes.gather(1, held)], 1)

        # `lift` turns a user's weights, in their priors' units, into moves along those columns.
        unit = values["user/scale"][0, 0, 1:]
        loc = values["user"][:, 0, 1:]
        embeddings = values["feature"][:, 0]
        lift = pad(
            torch.cat([unit.expand(len(gates), -1), gates * scales, spread], 1).diag_embed(), (1, 0)
        )
        lift[:, k : k + features, 1 : 1 + k] = gates[..., None] * (embeddings * unit)
        prior = torch.cat([loc, gates * (loc @ embeddings.T), 0 * spread], 1)
        point = torch.cat([self.vector, effect, at.gather(1, held)], 1)
        gradient = gradient + ((point - prior)[:, None] @ gram)[:, 0]
        cross = gram @ lift
        weights = Joint.of((lift.mT @ cross)[:, None], gradient[:, None] @ lift)
        mean, root = weights.mean[:, 0, :, None], weights.root[:, 0]
        self.move = prior + (lift @ mean)[..., 0] - point
        self.length = ((self.move[:, None] @ gram)[:, 0] * self.move).sum(1) / (
            self.user.T @ self.made
        )[:, 0]

        white = cross[:, k:] @ root.mT
        slope = (gradient - (cross @ mean)[..., 0])[:, k:]
        curvature = (gram.diagonal(0, 1, 2)[:, k:] - white.square().sum(2)).clamp_(min=0)
        kept = weights.variance[:, 0, 1 + k :]
        # A set that is not held is taken to be explained, and moved, as its features are.
        tiny = wholes.clamp_min(1e-9)
        explained, moved = (
            pad(x / tiny, (0, 1))[:, self.members].sum(2)
            for x in (
                (1 - curvature[:, :features] / tiny) * (wholes > 0),
                slopes - slope[:, :features],
            )
        )
        left = (1 - set_wholes * explained).clamp_(min=LEAST_LEFT)
        moved = moved.clamp(-2 * MOST_MOVE, 2 * MOST_MOVE)  # as far as its curvature holds
        of_sets = (set_slopes - set_wholes * moved, set_wholes * left, torch.ones_like(left))
        slope, curvature, kept = (
            self._as_cells(x[:, :features], rest.scatter(1, held, x[:, features:]))
            for x, rest in zip((slope, curvature, kept), of_sets, strict=True)
        )
        places = (
            1 + k + torch.arange(features + held.shape[1], device=on.device).expand(len(held), -1)
        )
        slot = torch.full_like(sets, -1, dtype=torch.long).scatter_(1, held, places[:, features:])
        slot = self._as_cells(places[:, :features], slot)
        lean = pad(-(white[:, :features] @ root[..., 1 : 1 + k]), (1, 0)).flatten(0, 1)[:, None]
        return Conditional(
            weights, CellFit(slope, whole, curvature, kept), on * (slot >= 0), slot, lean
        )

    def _gram(self, expected: Tensor, held: Tensor, exact: Tensor, rng: torch.Generator) -> Tensor:
        """(users, columns, columns): the curvature, with its cells' diagonal set to `exact`."""
        users, items, made = self.user.width, expected.shape[1], self.user.T @ self.made
        # A GPU has a deterministic running sum only of whole numbers.
        edges = (expected * 2**24).long().flatten().cumsum(0)
        ends = edges[self.user.T.starts[1:].long() * items - 1].double()
        starts = pad(ends[:-1], (1, 0))[:, None]
        spots = torch.arange(self.drawn, device=edges.device) + torch.rand(
            users, 1, generator=rng, device=edges.device
        )
        spots = (starts + spots.double() / self.drawn * (ends[:, None] - starts)).long().flatten()
        place = torch.searchsorted(edges, spots, right=True).clamp_(max=len(edges) - 1)
        query, item = place // items, place % items
        columns, k = take(self.columns, item), self.model.system.k
        x = columns[:, k : k + self.context.shape[1]]
        every = pad(x + take(self.context, query) if self.grid.contexts else x, (0, 1), value=1.0)
        members = self.members[held].flatten(1)[:, None].expand(-1, self.drawn, -1)
        sets = every.view(users, self.drawn, -1).gather(2, members).view(users * self.drawn, -1, 3)
        columns[:, columns.shape[1] - held.shape[1] :] = sets[..., 0] * sets[..., 1] * sets[..., 2]
        # Only differences among one query's alternatives say anything.
        of_queries = Sparse.pick(query, len(expected)).T
        sums = (of_queries @ columns) * of_queries.lengths.clamp_min(1)[:, None] ** -0.5
        sums = self.queries.padded(sums[:, None])[:, 0] * self.queries.real[..., None]
        columns = columns.view(users, self.drawn, -1)
        gram = (columns.mT @ columns).baddbmm_(sums.mT, sums, alpha=-1)
        gram *= (made / self.drawn)[..., None]
        diagonal = gram.diagonal(0, 1, 2)
        ratio = pad(
            (exact / diagonal[:, k:].clamp_min(1e-12)).sqrt().clamp(max=1), (k, 0), value=1.0
        )
        gram *= ratio[:, None] * ratio[..., None]
        gram.diagonal(0, 1, 2)[:, k:] = exact
        return gram

    def corrected(self, judged: Weighed, cells: CellFit) -> Weighed:
        """A count's likelihood is skewed. The Normal effect is weighed again by what that adds."""
        nodes, weights = (constant(tuple(x), cells.slope.device) for x in NODES)
        rate = self.skew * cells.curvature / (cells.whole * cells.kept).clamp_min(1e-9)
        rate = rate.clamp(-1, 1)
        count = cells.whole / (self.skew**2).clamp_min(1e-2)

        def rest(effect: Tensor) -> Tensor:
            x = (rate * (effect - self.at)).clamp_(max=20)
            return (x + x**2 / 2 - x.expm1()) * count

        # Where far more was chosen than expected, a Normal overshoots. The nodes go to the mode.
        pull = (rate**2 * judged.variance * count).clamp_(min=1e-9)
        far = (rate * (judged.effect - self.at)).clamp_(min=0)
        mode = far.minimum((far + far / pull).log1p())
        for _ in range(2):
            grown = pull * mode.expm1()
            mode = mode - (grown + (1 - pull) * mode - far) / (1 + grown)
        sd, narrowed = judged.variance.sqrt(), (1 + pull * mode.expm1()).rsqrt()
        nodes, weights = nodes[:, None, None], (weights / weights.sum())[:, None, None]
        standard = ((mode - far) / (rate * sd)).where(rate * sd != 0, 0) + narrowed * nodes
        effects = judged.effect + sd * standard
        height = rest(effects) + (nodes**2 - standard**2) / 2 + (weights * narrowed).log()
        total = height.logsumexp(0)
        chance, gain = (height - total).exp_(), total - rest(0 * self.at)
        mean = (chance * effects).sum(0)
        variance = (chance * (effects - mean) ** 2).sum(0).maximum(0.1 * (sd * narrowed) ** 2)
        self.promise = self._by_user(judged.evidence + gain)[1] / 4
        return Weighed(judged.evidence + gain, mean, variance)

    def follow(self, values: Values, found: Conditional, size: float) -> None:
        """Move towards the last `conditional`, but only as far as its curvature holds."""
        k, features = self.model.system.k, self.model.design.features
        move = (
            self.move * (MOST_MOVE * self.length.clamp_min(1e-9).rsqrt()).clamp(max=size)[:, None]
        )
        # A rare cell hardly counts in that length, and a count grows as the exponential of its
        # effect. After a whole step it could take all of the choices that are expected of the user.
        cells = move[:, k:].clamp(-1, 1) * (1 + move[:, k:].abs().clamp(min=1).log())
        effect, sets = self._by_user(self.at)
        self.vector = self.vector + move[:, :k]
        sets = sets.scatter_add(1, self.held, cells[:, features:])
        self.effect = self._as_cells(effect + cells[:, :features], sets)
