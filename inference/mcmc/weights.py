"""Kernels for tables of weights. They know the model only by its slopes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.mcmc.regression import Tiles, factor, unwhiten, whiten
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.schedule import Colour
from bpfis.inference.mcmc.slopes import weight_slope
from bpfis.model.rng import normal, uniform
from bpfis.model.sparse.matrix import dots, take
from bpfis.model.terms.term import Site

ACCEPTANCE, CLIMBS = 0.6, 5


def _tiles(target: Target, entries: str, colour: Colour) -> Tiles:
    return target.once(("tiles", entries, colour.number), lambda: Tiles(colour.total))


def _prior(target: Target, state: State, sites: Sequence[Site]) -> tuple[Tensor, Tensor]:
    """The mean and the precision of each row of tables that stand side by side."""
    parts = (target.prior(state, site) for site in sites)
    loc, scale = (torch.cat(part, -1) for part in zip(*parts, strict=True))
    return loc, scale**-2


@dataclass(frozen=True, eq=False)
class Regression:
    """An exact draw of some tables of one space, given a Normal working response.

    With slopes H, residuals e and precisions W in a key's rows, and a prior N(m, 1 / P), its vector
    w moves by N(A⁻¹ (Hᵀ W e + P (m − w)), A⁻¹), where A = Hᵀ W H + P. With `by_coordinate` each
    number is drawn given the others instead, which is quicker where keys have few rows each.
    It notes each conditional mean as `SITE/centre`.
    """

    target: Target
    sites: Sequence[Site]
    entries: str
    by_coordinate: bool = False

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, sites = self.target, self.sites
        slope = weight_slope(target, state, sites, self.entries)
        schedule, values = target.schedule(self.entries), [state.values[s.name] for s in sites]
        parts = (torch.cat(values, -1), *_prior(target, state, sites))
        table, loc, precision = (take(part, schedule.order) for part in parts)
        of_keys = (precision, precision * (loc - table), normal(table, step.rng))
        response, of_rows = target.working(state, step)
        centre, root = table.clone(), of_rows.sqrt()
        residual = (response - state.score) * root
        draw = self._coordinates if self.by_coordinate else self._vectors
        for colour in schedule.colours:
            design = slope(colour, table).mul_(colour.of_rows(root)[..., None])
            mine = (part[colour.keys] for part in of_keys)
            mean, change, after = draw(colour, design, colour.of_rows(residual), *mine)
            centre[colour.keys] += mean
            table[colour.keys] += change
            residual = colour.into_rows(residual, after)
        table, centre = take(table, schedule.rank), take(centre, schedule.rank)
        names, widths = [site.name for site in sites], [site.width for site in sites]
        tables, centres = (zip(names, x.split(widths, -1), strict=True) for x in (table, centre))
        notes = {f"{name}/centre": value for name, value in centres}
        return state.moved(dict(tables), response - residual / root, **notes), None

    def _vectors(
        self, colour: Colour, design: Tensor, residual: Tensor, *of_keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The conditional mean's change, the draw's, and the new residuals.

        of_keys: the prior's precision, its gradient, and standard Normal draws.
        """
        precision, gradient, standard = of_keys
        tiles = _tiles(self.target, self.entries, colour)
        tiled = tiles.of(design)
        lower = factor(tiles.total @ (tiled.mT @ tiled), precision)
        of_rows = tiles.total @ (tiles.of(residual[..., None]).mT @ tiled)[..., 0, :]
        mean = whiten(lower, gradient + of_rows)
        change = unwhiten(lower, mean + standard)
        return unwhiten(lower, mean), change, residual - tiles.times(tiled, change)

    def _coordinates(
        self, colour: Colour, design: Tensor, residual: Tensor, *of_keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        precision, gradient, standard = of_keys
        precision = precision + colour.total @ design.square()
        spread, changes = standard * precision.rsqrt(), []
        for d, slope in enumerate(design.movedim(-1, 0).contiguous()):
            mean = (gradient[..., d] + colour.total @ (slope * residual)) / precision[..., d]
            changes.append(mean + spread[..., d])
            residual = residual.addcmul(slope, colour.key @ changes[-1], value=-1)
        change = torch.stack(changes, -1)
        return change - spread, change, residual


@dataclass(frozen=True, eq=False)
class Langevin:
    """A Metropolis step on each user's vector, under any likelihood.

    With gradient g and curvature A, the proposal is N(w + h A⁻¹ g, h (2 − h) A⁻¹): exact for a
    Normal conditional at any stride h. The curvature and the stride adapt only during warm-up.
    """

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor]:
        vectors, slopes = state.values[self.site.name], self._slopes(state)
        lower = state.notes.get("curvature")
        lower = self._curvature(state, step, slopes) if step.warm_up or lower is None else lower
        stride = state.notes.get("stride", torch.full_like(vectors[..., :1], 0.5))
        spread, noise = (stride * (2 - stride)).sqrt(), normal(vectors, step.rng)
        gradient = whiten(lower, self._gradient(state, step, slopes))
        forward = stride * gradient + spread * noise
        new = self._moved(state, slopes, unwhiten(lower, forward))
        back = (forward + stride * whiten(lower, self._gradient(new, step, slopes))) / spread
        ratio = self._gain(state, step, new) + (noise**2 - back**2).sum(-1) / 2
        ratio = ratio.nan_to_num(-torch.inf)
        if step.warm_up:
            stride = (stride * (ratio.clamp(max=0).exp() - ACCEPTANCE).exp()[..., None]).clamp(
                0.01, 1
            )
        accepted = uniform(ratio, step.rng).log() < ratio
        centre = {f"{self.site.name}/centre": vectors + unwhiten(lower, gradient)}
        state = self._keep(accepted, state, new).moved({}, curvature=lower, stride=stride, **centre)
        return state, accepted.float().mean(0)

    def climb(self, state: State, step: Step) -> State:
        """Damped Newton steps to the mode, then a draw around it: a start for a new user."""
        slopes, length = self._slopes(state), torch.ones_like(state.values[self.site.name][..., :1])
        for _ in range(CLIMBS):
            lower = self._curvature(state, step, slopes)
            newton = unwhiten(lower, whiten(lower, self._gradient(state, step, slopes)))
            new = self._moved(state, slopes, length * newton)
            better = self._gain(state, step, new) > 0
            length = torch.where(better[..., None], (2 * length).clamp(max=1), length / 3)
            state = self._keep(better, state, new)
        return self._moved(state, slopes, unwhiten(lower, normal(newton, step.rng)))

    @property
    def _colour(self) -> Colour:
        """A row has one user, and rows are sorted by user."""
        (colour,) = self.target.schedule("users").colours
        return colour

    def _slopes(self, state: State) -> Tensor:
        slope = weight_slope(self.target, state, [self.site], "users")
        return slope(self._colour, state.values[self.site.name])

    def _moved(self, state: State, slopes: Tensor, change: Tensor) -> State:
        score = state.score + (self._colour.key @ change).mul_(slopes).sum(-1)
        return state.moved({self.site.name: state.values[self.site.name] + change}, score)

    def _keep(self, moves: Tensor, state: State, new: State) -> State:
        name = self.site.name
        vectors = torch.where(moves[..., None], new.values[name], state.values[name])
        score = torch.where(take(moves, self._colour.key.columns), new.score, state.score)
        return state.moved({name: vectors}, score)

    def _gain(self, state: State, step: Step, new: State) -> Tensor:
        loc, precision = _prior(self.target, state, [self.site])
        before, after = ((one.values[self.site.name] - loc).square() for one in (state, new))
        of_rows = self.target.gain_by_user(state, step, new.score)
        return of_rows + (precision * (before - after)).sum(-1) / 2

    def _gradient(self, state: State, step: Step, slopes: Tensor) -> Tensor:
        target, (loc, precision) = self.target, _prior(self.target, state, [self.site])
        of_rows = target.likelihood.gradient(
            target.batch, state.score, target.parameters(state, step)
        )
        of_prior = precision * (loc - state.values[self.site.name])
        return self._colour.total @ (slopes * of_rows[..., None]) + of_prior

    def _curvature(self, state: State, step: Step, slopes: Tensor) -> Tensor:
        target, parameters = self.target, self.target.parameters(state, step)
        design = target.likelihood.whitened(target.batch, state.score, parameters, slopes)
        tiles = _tiles(target, "users", self._colour)
        tiled = tiles.of(design)
        return factor(tiles.total @ (tiled.mT @ tiled), _prior(target, state, [self.site])[1])


@dataclass(frozen=True, eq=False)
class Offset:
    """An exact draw of the offset, given a Normal working response."""

    target: Target

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, old = self.target, state.values["offset"]
        response, weight = target.working(state, step)
        residual = response - state.score
        prior = target.system.points["offset"] ** -2
        precision = weight.sum(0) + prior
        change = (dots(weight, residual) - prior * old) / precision
        change = change + normal(old, step.rng) * precision.rsqrt()
        return state.moved(
            {"offset": old + change}, torch.add(state.score, change, out=residual)
        ), None
