"""What a fit says of heredity: its coins' rate, and how often pairs are on beside their parents."""

from itertools import pairwise

import torch
from torch import Tensor

from bpfis.inference.mcmc.users import UserChains, draws_for_chains, user_chunks
from bpfis.inference.posterior import Posterior
from bpfis.inference.summary import CHUNK
from bpfis.model.sparse.matrix import spaced

RATE_GRID = (torch.arange(200) + 0.5) / 200
# With fewer rows than this, a pair would mostly repeat the prior that it was fitted under.
ENOUGH_ROWS = 5
CHUNKS, DRAWS, WARM_UP = 12, 30, 8


def coin_rate(posterior: Posterior, users: Tensor, sweeps: int = 30) -> Tensor:
    """The posterior of one `pi2` for all pairs, as probabilities on the grid `RATE_GRID`.

    Sampling the rate given the coins barely moves when each coin is weakly informed, and then
    looks far too certain. So we sum each coin out, given the rest, and multiply those terms as if
    they were independent: a pseudo-likelihood, under a uniform prior.
    """
    chains = UserChains(posterior, users, list(range(4)), every_cell=False)
    grid = RATE_GRID.to(users.device)
    edges = torch.linspace(-8, 8, 1601, device=users.device)
    per_bin = torch.log1p(grid[:, None].double() * torch.expm1(edges.double()))
    density: list[Tensor] = []
    for _ in range(sweeps):
        state = chains.sweep(warm=len(density) < sweeps // 2)
        # Weak evidence is most of it, so its two leading terms are kept exact, not binned.
        evidence = state.notes["coin2/evidence"].T.double()
        strong, excess = evidence.abs() > 0.05, torch.expm1(evidence.clamp(-1, 1))
        bins = ((evidence.clamp(-8, 8) + 8) * 100).round().long()
        counts = torch.stack(
            [b[s].bincount(minlength=1601) for b, s in zip(bins, strong, strict=True)]
        )
        first, second = ((excess * ~strong) ** power for power in (1, 2))
        weak = first.sum(1, keepdim=True) * grid - second.sum(1, keepdim=True) * grid**2 / 2
        density.append((counts.double() @ per_bin.T + weak).softmax(1).float())
        chains.state = state.moved({"coin2/rate": (density[-1] @ grid)[None]})
    return torch.stack(density[sweeps // 2 :]).mean((0, 1))


def on_by_parents(posterior: Posterior) -> Tensor:
    """(3, draws): the share of pairs with enough rows that are on, with 0, 1 and 2 features on.

    It is NaN where a draw has no such pair. On large data it covers some runs of users.
    """
    edges = user_chunks(posterior, CHUNK)
    runs = edges.new_tensor(list(pairwise(edges.tolist())))
    draws, on, count = (
        draws_for_chains(posterior, 1, DRAWS),
        edges.new_zeros(()),
        edges.new_zeros(()),
    )
    for first, last in spaced(runs, CHUNKS).tolist():
        users = torch.arange(first, last, device=edges.device)
        chains = UserChains(posterior, users, draws, every_cell=False)
        chains.arrive(WARM_UP)
        scope, batch = chains.target.scope(chains.state), chains.batch
        entries = batch.entries("pair_cells").T.pattern
        rows = entries.lengths
        if batch.exposure is not None and batch.response is not None:  # alternatives are no rows
            rows = entries @ batch.response
        parents = torch.stack(scope.parents(2)).sum(0)[rows >= ENOUGH_ROWS]
        cases = torch.stack([parents == n for n in range(3)])
        on = on + (cases * scope.selection(2)[rows >= ENOUGH_ROWS]).sum(1)
        count = count + cases.sum(1)
    return on / count
