"""Chains for some users of a fit, given draws of what users share."""

from torch import Tensor

from bpfis.inference.devices import HOST, moved
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.samplers import of_users
from bpfis.inference.mcmc.target import Target
from bpfis.inference.posterior import Posterior
from bpfis.inference.user_rows import evidence_rows
from bpfis.model.sparse.batch import make_batch


def draws_for_chains(posterior: Posterior, chains: int, most: int) -> list[int]:
    """Numbered draws of the posterior: as many, up to `most`, for each of some chains in turn.

    Kept draws stay in their order, so each chain gets a stretch of its own.
    """
    members = posterior.members
    if members == 1:
        return list(range(chains * most))
    count = chains * max(min(most, members // chains), 1)
    return [posterior.numbers[place * members // count] for place in range(count)]


def users_chain(
    posterior: Posterior, users: Tensor, draws: list[int], every_cell: bool = True
) -> Chain:
    """On the CPU, a chain for each of `draws`, conditioned on that draw of the shared weights.

    Without `every_cell`, the gates that none of a user's rows touches are left out.
    """
    rows = evidence_rows(posterior, users)
    batch = make_batch(
        posterior.design, rows, posterior.system.orders, users if every_cell else None
    )
    target = Target(moved(posterior.model, HOST), moved(batch, HOST))
    values = moved(posterior.draws(batch.keys, draws), HOST)
    return Chain(target, of_users(target), values, (posterior.seed, int(users[0]), len(draws)))


def arrive(chain: Chain, posterior: Posterior, sweeps: int) -> None:
    """Reach the posterior. The kept draws of full chains are there already, or very near."""
    chain.warm_up(sweeps if posterior.members == 1 else 1, tempered=posterior.members == 1)
