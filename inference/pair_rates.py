"""What a fit says of heredity: its coins' rate, and how often pairs are on beside their parents."""

from collections.abc import Callable

import torch
from torch import Tensor

from bpfis.inference.columns import rows_of
from bpfis.inference.mcmc.users import users_chain
from bpfis.inference.posterior import Posterior
from bpfis.inference.structured import rates
from bpfis.inference.structured.alone import Alone
from bpfis.inference.structured.program import drawn_users
from bpfis.inference.summary import CHUNK
from bpfis.inference.user_rows import sample_of_users
from bpfis.model.priors import logit
from bpfis.model.sparse.batch import make_batch

RATE_GRID = (torch.arange(200) + 0.5) / 200
# With fewer rows than this, a pair would mostly repeat the prior that it was fitted under.
ENOUGH_ROWS = 5
CHUNKS, DRAWS = 12, 20


def coin_rate(posterior: Posterior, users: Tensor, sweeps: int = 30) -> Tensor:
    """The posterior of one `pi2` for all pairs, as probabilities on the grid `RATE_GRID`.

    Sampling the rate given the coins barely moves when each coin is weakly informed, and then
    looks far too certain. So we sum each coin out, given the rest, and multiply those terms as if
    they were independent: a pseudo-likelihood, under a uniform prior.
    """
    sweep, rate, density = _coins_evidence(posterior, users), None, list[Tensor]()
    for _ in range(sweeps):
        evidence = sweep(rate).cpu()
        chain = torch.arange(evidence.shape[1]).expand_as(evidence)
        counts = rates.counted(evidence.flatten(), chain.flatten(), evidence.shape[1])
        density.append(rates.log_likelihoods(counts, RATE_GRID).softmax(1).float())
        rate = (density[-1] @ RATE_GRID)[None]
    return torch.stack(density[sweeps // 2 :]).mean((0, 1))


def _coins_evidence(posterior: Posterior, users: Tensor) -> Callable[[Tensor | None], Tensor]:
    """What moves some users on under a new rate, and returns their coins' log Bayes factors."""
    if posterior.model.samples_users:
        chain = users_chain(posterior, users, list(range(4)), every_cell=False)

        def sweep(rate: Tensor | None) -> Tensor:
            chain.state = chain.state.moved({} if rate is None else {"coin2/rate": rate})
            chain.warm_up(1)
            heads = chain.state.means[chain.target.system.selections["coin2"]]
            return logit(heads) - logit(chain.target.rates(chain.state, "coin2"))

        return sweep
    alone = Alone(posterior, users[posterior.rows.index_of(users)[0] > 0])
    alone.step.judges_coins = True

    def step(rate: Tensor | None) -> Tensor:
        alone.shared |= {} if rate is None else {"coin2/rate": rate.to(users.device)}
        return alone().evidence["coin2"]

    return step


def on_by_parents(posterior: Posterior) -> Tensor:
    """(3, draws): the share of pairs with enough rows that are on, with 0, 1 and 2 features on.

    It is NaN where a draw has no such pair. On large data it covers some runs of users.
    """
    on, count, system = torch.zeros(()), torch.zeros(()), posterior.model.with_coins().system
    for users in sample_of_users(posterior, CHUNK, CHUNKS):
        rows = posterior.rows.take(posterior.rows.index_of(users)[1])
        batch, drawn = make_batch(posterior.design, rows, system.orders), posterior
        if posterior.members == 1 and posterior.model.sums_out and len(rows):
            drawn = drawn_users(posterior, rows.user.unique_consecutive(), DRAWS)
        scope = drawn.system.scope(batch, drawn.draws(batch.keys, drawn.spread(DRAWS)))
        enough = rows_of(batch, 2) >= ENOUGH_ROWS
        parents = torch.stack(scope.parents(2)).sum(0)[enough]
        cases = torch.stack([parents == n for n in range(3)])
        on, count = on + (cases * scope.selection(2)[enough]).sum(1), count + cases.sum(1)
    return on / count
