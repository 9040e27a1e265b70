"""A fit as a Pyro model and guide, for Pyro's own tools."""

from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from bpfis.analysis.tables.labels import Labels
from bpfis.data.errors import DataError
from bpfis.fitting.fit import Fit
from bpfis.inference.mcmc.users import with_alternatives
from bpfis.inference.svi.trainer import FINAL_TEMPERATURE
from bpfis.model.cells import Cells, Plates
from bpfis.model.likelihoods.ordinal import Levels
from bpfis.model.priors import logit
from bpfis.model.selection import RelaxedSelection
from bpfis.model.sparse.batch import CELLS, ORDER, make_batch
from bpfis.model.sparse.design import set_members


class Programs:
    """`model` and `guide`, over the users, items and cells that some rows touch.

    `rows` has the user and item of each score, and `index[site]` labels a site's rows. The score
    and the response are in the user's units; weights are in the model's.
    """

    def __init__(self, fit: Fit, frame: pd.DataFrame | None) -> None:
        posterior, encoding = fit.posterior, fit.encoding
        rows = posterior.rows
        if frame is not None:
            try:
                encoding.column(frame, "response")
            except (DataError, KeyError):
                rows = fit.observations(encoding.pairs(frame))
            else:
                rows = fit.observations(encoding.held_out(frame))
        if not len(rows) or bool((rows.user < 0).any() | (rows.item < 0).any()):
            raise DataError("to_pyro needs rows, of users and items that the model knows")
        if posterior.system.likelihood.alternatives(rows):
            rows = with_alternatives(posterior, rows.by_user())
        self._posterior, self.labels = posterior, fit.labels
        self._batch = make_batch(posterior.design, rows, posterior.system.listed_orders)
        self._hypers = {name: x.transpose(0, 1) for name, x in posterior.stacked_hyper.items()}
        self._marginals = posterior.marginals(self._batch.keys)
        user, item = rows.user.cpu().numpy(), rows.item.cpu().numpy()
        self.rows = pd.DataFrame({"user": encoding.users[user], "item": encoding.items[item]})
        self.index = {name: self._index(s.space) for name, s in posterior.system.sites.items()}

    @property
    def cells(self) -> Cells:
        """What `bpfis.model.default.story`, or your own copy of it, takes."""
        model = self._posterior.model
        if not model.is_default:
            raise ValueError("cells are for the default model of ratings or clicks")
        return Cells(model.system, model.priors, self._batch, self._hyper)

    @property
    def _hyper(self) -> dict[str, Tensor]:
        return {name: value.mean(0) for name, value in self._hypers.items()}

    def model(self, observed: bool = False) -> Tensor:
        """The fitted priors and the likelihood. It draws responses unless they are `observed`."""
        if observed and self._batch.response is None:
            raise DataError("these rows have no responses to observe")
        centre, spread = self.labels.centre, self.labels.spread
        with _InUnits(self._posterior.system.likelihood.observed, self.labels):
            score = self._posterior.model(self._batch, self._hyper, {}, observed)
        with pyro.plate("scores", len(self.rows), dim=-1, device=str(score.device)):
            return pyro.deterministic("score", centre + spread * score, event_dim=0)

    def guide(self, observed: bool = False) -> None:
        """The fitted guide. After Gibbs, it picks one of the kept draws."""
        system, plate = self._posterior.system, Plates(self._batch.keys, {})
        member = torch.zeros(1, dtype=torch.long, device=self._posterior.design.device)
        with plate("shared"):
            if self._posterior.members > 1:
                alike = dist.Categorical(logits=member.new_zeros(self._posterior.members).float())
                member = pyro.sample("draw", alike, infer={"is_auxiliary": True})
            for name in system.points:
                pyro.sample(name, dist.Delta(self._hypers[name][member[..., 0]]))
        for name, site in system.sites.items():
            means, sds = self._marginals[name]
            mean = means.transpose(0, 1)[member[..., 0]]
            with plate(site.space):
                if site.width:
                    sd = 0 * mean if sds is None else sds.transpose(0, 1)[member[..., 0]]
                    pyro.sample(name, dist.Normal(mean, sd.clamp_min(1e-6)).to_event(1))
                else:
                    pyro.sample(name, RelaxedSelection(logit(mean), FINAL_TEMPERATURE))

    def _index(self, space: str) -> pd.Index:
        labels, keys, size = self.labels, self._batch.keys[space].cpu(), self._batch.features
        if sittings := self._posterior.design.sittings if space == "sittings" else None:
            user, start, seconds = (part.numpy() for part in sittings.described(keys))
            parts = [labels.users[user], start, seconds]
            return pd.MultiIndex.from_arrays(parts, names=["user", "start", "seconds"])
        if space not in ORDER:
            return pd.Index(getattr(labels, space)[keys.numpy()], name=space[:-1])
        members = labels.features[set_members(keys, size, ORDER[space]).T.numpy()]
        names = pd.Index([" × ".join(one) for one in members], name="feature")
        if space not in CELLS.values():
            return names
        owner = (keys // size ** ORDER[space]).numpy()
        if self._posterior.design.owner is not None:
            return pd.MultiIndex.from_arrays([owner, names], names=["group", "feature"])
        return pd.MultiIndex.from_arrays([labels.users[owner], names], names=["user", "feature"])


class _InUnits(Messenger):
    """Undoes the standardising of one site."""

    def __init__(self, name: str, labels: Labels) -> None:
        self.name, self.levels = name, labels.levels
        self.units = dist.transforms.AffineTransform(labels.centre, labels.spread)

    def _pyro_sample(self, message: Any) -> None:
        if message["name"] != self.name or (self.units.loc, self.units.scale) == (0, 1):
            return
        given = message["fn"]
        if isinstance(inner := getattr(given, "base_dist", given), Levels):  # a plate wraps it
            stars = Levels(
                inner.levels.new_tensor(self.levels),
                inner.cuts,
                inner.centre,
                inner.noise,
                inner.tails,
            )
            message["fn"] = stars.expand(given.batch_shape)
        else:
            message["fn"] = dist.TransformedDistribution(given, self.units)
        if message["value"] is not None:
            message["value"] = self.units(message["value"])
