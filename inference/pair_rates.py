"""What a fit says of heredity: its coins' rate, and how often pairs are on beside their parents."""

import torch
from torch import Tensor

from bpfis.inference.mcmc.tally import rows_of
from bpfis.inference.mcmc.users import arrive, draws_for_chains, sample_of_users, users_chain
from bpfis.inference.posterior import Posterior
from bpfis.inference.summary import CHUNK
from bpfis.model.priors import logit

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
    chain, grid = users_chain(posterior, users, list(range(4)), every_cell=False), RATE_GRID
    per_bin = torch.log1p(
        grid[:, None].double() * torch.expm1(torch.linspace(-8, 8, 1601).double())
    )
    coins, density = chain.target.system.selections["coin2"], list[Tensor]()
    for done in range(sweeps):
        (chain.warm_up if done < sweeps // 2 else chain.run)(1)
        state = chain.state
        evidence = (
            logit(state.means[coins]) - logit(chain.target.rates(state, coins.name))
        ).T.double()
        # Weak evidence is most of it, so its two leading terms are kept exact, not binned.
        strong, excess = evidence.abs() > 0.05, torch.expm1(evidence.clamp(-1, 1))
        bins = ((evidence.clamp(-8, 8) + 8) * 100).round().long()
        counts = torch.stack(
            [b[s].bincount(minlength=1601) for b, s in zip(bins, strong, strict=True)]
        )
        first, second = ((excess * ~strong) ** power for power in (1, 2))
        weak = first.sum(1, keepdim=True) * grid - second.sum(1, keepdim=True) * grid**2 / 2
        density.append((counts.double() @ per_bin.T + weak).softmax(1).float())
        chain.state = state.moved({"coin2/rate": (density[-1] @ grid)[None]})
    return torch.stack(density[sweeps // 2 :]).mean((0, 1))


def on_by_parents(posterior: Posterior) -> Tensor:
    """(3, draws): the share of pairs with enough rows that are on, with 0, 1 and 2 features on.

    It is NaN where a draw has no such pair. On large data it covers some runs of users.
    """
    draws, on, count = draws_for_chains(posterior, 1, DRAWS), torch.zeros(()), torch.zeros(())
    for users in sample_of_users(posterior, CHUNK, CHUNKS):
        chain = users_chain(posterior, users, draws, False)
        arrive(chain, posterior, WARM_UP)
        scope, enough = (
            chain.target.scope(chain.state),
            rows_of(chain.target.batch, 2) >= ENOUGH_ROWS,
        )
        parents = torch.stack(scope.parents(2)).sum(0)[enough]
        cases = torch.stack([parents == n for n in range(3)])
        on, count = on + (cases * scope.selection(2)[enough]).sum(1), count + cases.sum(1)
    return on / count
