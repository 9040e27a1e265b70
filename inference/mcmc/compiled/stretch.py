"""The slopes that `stretch.Stretch` needs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.mcmc.compiled.algebra import dot
from bpfis.inference.mcmc.compiled.arrays import Runs, by_chain, by_key, runs_of
from bpfis.inference.mcmc.compiled.lanes import AHEAD, LANES, padded, prefetch
from bpfis.inference.mcmc.compiled.partners import Partners, expect, partners_of, put_partner
from bpfis.inference.mcmc.sampler import State, Target
from bpfis.model.compiled import compiled
from bpfis.model.terms.term import Site


def slopes_of(target: Target, state: State, site: Site, parts: list[Tensor]) -> list[Tensor]:
    """(rows, chains): what each of some parts of a site's embeddings adds to the scores."""
    size, embeddings = padded(site.k), torch.stack([part[..., site.scalar :] for part in parts], 2)
    tables = by_chain(pad(embeddings, (0, size - site.k)))
    slopes = np.zeros((len(parts), *state.score.T.shape), np.float32)
    keys = runs_of(target.batch.entries(site.space))
    partners = partners_of(target, state, site, site.space)
    _slopes(keys, partners, tables, np.zeros((1, size), np.float32), slopes)
    return [by_key(slope) for slope in slopes]


@compiled
def _slopes(
    keys: Runs, partners: Partners, tables: np.ndarray, partner: np.ndarray, slopes: np.ndarray
) -> None:
    """`tables` is (chains, keys, parts, ·), and `slopes` (parts, chains, rows)."""
    size = tables.shape[2] * tables.shape[3]
    for c in range(len(tables)):
        for row in range(slopes.shape[2]):
            if row + 2 * AHEAD < slopes.shape[2]:
                expect(partners, c, row + 2 * AHEAD, row + AHEAD)
                for e in range(keys.starts[row + AHEAD], keys.starts[row + AHEAD + 1]):
                    for lane in range(0, size, LANES):
                        prefetch(tables, (c * tables.shape[1] + keys.place[e]) * size + lane)
            put_partner(partners, c, row, -1, np.float32(1), partner, 0)
            for e in range(keys.starts[row], keys.starts[row + 1]):
                for part in range(len(slopes)):
                    slopes[part, c, row] += dot(tables[c, keys.place[e]], part, partner[0])
