"""Erasing users from a fit. Everyone after them moves up, so that no trace of a place is left."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpfis.data.errors import DataError
from bpfis.fitting import assembly
from bpfis.fitting.fit import Fit, listed
from bpfis.fitting.redacting import holders, redacted
from bpfis.inference.posterior import Posterior, Variational
from bpfis.inference.svi.preset import PaperGuide
from bpfis.model.sparse.batch import CELLS, ORDER, PERSONAL
from bpfis.model.sparse.design import Design, set_keys, set_members
from bpfis.model.sparse.sittings import USER
from bpfis.ranking.tuning import refreshed


def without(fit: Fit, users: Any) -> Fit:
    """A shard cannot tell what others' users have, so it takes out only what these had."""
    left = without_rows(fit, users)
    unheld = (holders(left) == 0) & ((holders(fit) > 0) | (not fit.encoding.shard))
    return without_features(left, unheld, listed(users))


def without_features(fit: Fit, unheld: np.ndarray, users: Any) -> Fit:
    """The names and the weights of categories that nobody has, and `users`' ids as categories."""
    old, design = fit.posterior, fit.posterior.design
    if len(sides := np.flatnonzero(unheld[fit.tensorizer.side(fit.encoding)])):
        everyone, gated = (fit.codes(np.ones(n)).bool() for n in (design.users, design.features))
        moved = Renumbering(design, everyone, gated, fit.codes(sides))
        fit = replace(fit, posterior=moved.posterior(old))
    return redacted(fit, unheld, users)


def without_rows(fit: Fit, users: Any) -> Fit:
    asked, old = listed(users), fit.posterior
    codes = fit.encoding.user_codes(asked)
    for one in asked[codes < 0].tolist():
        raise DataError(f"the model does not know the user {one!r}, so nobody was erased")
    kept = torch.ones(old.design.users, dtype=torch.bool, device=fit.device)
    kept[fit.codes(codes)] = False
    rows = old.rows.take(kept[old.rows.user].nonzero()[:, 0])
    if not len(rows):
        raise DataError("no user would be left; delete the model instead")

    encoding, stays = fit.encoding.with_users(kept.cpu().numpy()), kept.cpu().numpy()
    tensorizer, features = fit.tensorizer.with_users(fit.encoding, stays)
    moved = Renumbering(old.design, kept, torch.tensor(features, device=fit.device))
    context = rows.gated.renumbered(moved.feature[rows.gated.columns], int(features.sum()))
    rows = replace(rows, user=moved.user[rows.user], gated=context)
    owner = None if old.design.owner is None else old.design.owner[kept]
    design = tensorizer.design(encoding, fit.device)
    design = assembly.with_groups(fit.settings, encoding, design, rows, owner)
    posterior = replace(moved.posterior(old), rows=rows)
    posterior = replace(posterior, model=old.model.on(tensorizer.with_rows(design, rows)))
    history = fit.history
    if history and not encoding.shard:  # its weights come straight from who had what
        history = refreshed(history.tuned, posterior)
    parts: dict[str, Any] = {"encoding": encoding, "tensorizer": tensorizer, "posterior": posterior}
    return replace(fit, **parts, history=history)


class Renumbering:
    """The new codes, −1 for those that go, of users and of gated features.

    Features go only under the paper's preset, in which a user's id is one.
    """

    def __init__(
        self, design: Design, users: Tensor, features: Tensor, sides: Tensor | None = None
    ) -> None:
        """`sides` are the codes of side features whose weights go."""
        self.design, self.users, self.features, self.sides = design, users, features, sides
        self.user, self.feature = (torch.where(x, x.cumsum(0) - 1, -1) for x in (users, features))

    def keys(self, space: str, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys that stay, renumbered; and which those are."""
        size, now, stays = 1, 1, torch.ones_like(keys, dtype=torch.bool)
        rest = torch.zeros_like(keys)
        if order := ORDER.get(space):
            count, left = max(len(self.features), 1), max(int(self.features.sum()), 1)
            members = self.feature[set_members(keys, count, order)]
            size, now = count**order, left**order
            rest, stays = set_keys(list(members), left), (members >= 0).all(0)
        elif space == "sittings":
            size, now, rest = USER, USER, keys % USER
        elif space == "sides" and self.sides is not None:
            stays = ~torch.isin(keys, self.sides)
        owner = keys // size
        if space in PERSONAL and (self.design.owner is None or space not in CELLS.values()):
            owner = self.user[owner]
        stays &= owner >= 0
        return (owner * now + rest)[stays], stays

    def posterior(self, old: Posterior) -> Posterior:
        found = {space: self.keys(space, keys) for space, keys in old.keys.items()}
        keys, sites = {space: pair[0] for space, pair in found.items()}, old.system.sites

        def rows(tables: dict[str, Tensor]) -> dict[str, Tensor]:
            of = {name: sites.get(name.partition("/")[0]) for name in tables}
            return tables | {n: tables[n][found[site.space][1]] for n, site in of.items() if site}

        new = old.with_tables(keys, rows)
        if isinstance(new, Variational) and isinstance(new.fitted, PaperGuide):
            new.fitted.pairs = pairs = deepcopy(new.fitted.pairs)
            pairs.embedding = torch.nn.Parameter(pairs.embedding.detach()[self.features])
        hypers = [dict(hyper) for hyper in old.hypers]
        for hyper in hypers:
            hyper["membership"] = hyper["membership"][self.users[: len(hyper["membership"])]]
            if len(hyper["gate/rate"]) == len(self.features):
                hyper["gate/rate"] = hyper["gate/rate"][self.features]
        return replace(new, tallies=self._tallies(old.tallies)).with_hypers(hypers)

    def _tallies(self, tallies: dict[str, Tensor]) -> dict[str, Tensor]:
        kept = {"users": self.keys("users", tallies["users"])[0]} if tallies else {}
        for name in tallies.keys() - {"users"}:
            table = name.partition("/")[0]
            space = "users" if table == "membership" else CELLS[int(table)]
            keys, stays = self.keys(space, tallies[f"{table}/key"])
            kept[name] = keys if name.endswith("/key") else tallies[name][stays]
        return kept
