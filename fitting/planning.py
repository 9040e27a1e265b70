"""The plan of a fit: every setting that the user left open, from the feedback and its size."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bpfis.data.encoding import Encoding, Rows
from bpfis.data.encoding.feedback import CHOICE_SETS, RATINGS, Feedback
from bpfis.fitting import memory, preset
from bpfis.fitting.assembly import gibbs_needs, system_for
from bpfis.fitting.tensorizer import few_levels
from bpfis.inference.chains import DRAWS
from bpfis.inference.structured.users import SIZE
from bpfis.inference.svi.trainer import Plan
from bpfis.inference.team import Team
from bpfis.model.slabs import OwnEmbedding, Slab
from bpfis.model.sparse.batch import SETS
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import spaced, sums_by
from bpfis.model.system import System
from bpfis.model.terms.networks import Interaction
from bpfis.settings import PI1, RATED, Settings

# A cell is one user's copy of a pair or a triple. The best supported sets stay in the model up to
# FEW_CELLS in all. So do the first FEW_SETS, up to MOST_CELLS for each worker.
FEW_SETS, FEW_CELLS, MOST_CELLS = 1_000, 2_000_000, 30_000_000
HOST_BLOCK, DEVICE_BLOCK = 1 << 15, 1 << 21  # rows
SPANNED = 2 / 3  # as four factors of two levels are: 11 of 16
SAMPLED_ENTRIES = 20_000_000  # of rows with a context, whose sets are counted
# What chains need, as measured by benchmarks/scale.py: bytes for each row, for each entry of a set
# in a row, and for each chain's copy of a cell. They may have this share of the memory.
ROW_BYTES, ENTRY_BYTES, CELL_BYTES, MEMORY_SHARE = 400, 20, 350, 0.9


def resolved(
    asked: Settings, feedback: Feedback, interaction: Interaction | None = None, stars: bool = False
) -> Settings:
    """All that does not depend on the size of the data. `stars` if ratings have few levels."""
    lists = feedback.lists and not asked.preset
    lists &= not feedback.responds or asked.likelihood in ("auto", *RATED)
    if asked.history and not lists:
        raise ValueError(
            "`history=True` is for implicit feedback, or for ratings under the normal or the "
            "ordinal likelihood, without a preset"
        )
    if asked.preset:
        asked, stars = _filled(replace(asked, **preset.OFF), preset.DEFAULTS), False
    plain = asked.model == "bp-fm" and not (
        interaction is not None or asked.preset or asked.share_selections
    )
    defaults = {"history": lists, "slab": "personal" if plain else "embedding"} | feedback.defaults
    if stars:
        defaults["likelihood"] = "ordinal"
    settings = _filled(asked, defaults)
    if not plain and isinstance(settings.slab, Slab) and settings.personal:
        settings = replace(settings, slab=OwnEmbedding(settings.slab))
    if not settings.personal and settings.slab != "attendance":  # they learn it unless it is given
        settings = _filled(settings, {"pi1": PI1})
    system = system_for(settings, interaction)
    if settings.refine == "auto" and (gibbs_needs(settings, system) or system.pooled):
        return replace(settings, refine=None)
    return settings


def for_data(
    asked: Settings, encoding: Encoding, rows: Rows, interaction: Interaction | None, team: Team
) -> tuple[Settings, list[str]]:
    """`resolved`, as some rows suggest; and notes for the user. It warns of idle settings."""
    feedback, notes = encoding.feedback, list[str]()
    stars = feedback.graded and few_levels(rows, team.holders)
    settings = resolved(asked, feedback, interaction, stars)
    personal = encoding.rules.panel or encoding.has_items
    if settings.model == "bp-fm" and feedback.in_sets and not personal:
        notes.append(
            "One choice from each person cannot show their tastes, so the model is linear."
        )
        settings = replace(settings, model="linear")
    plain = asked.k is None and interaction is None
    if plain and all(team.gather(are_conditions(settings, encoding, rows))):
        settings = replace(settings, k=0)
    for sentence in asked.idle(settings, system_for(settings, interaction)):
        warnings.warn(sentence, stacklevel=6)
    if rows.weight is not None and not (settings.history or feedback.in_sets):
        warnings.warn("`weight=` has no effect here: it needs `history=True`.", stacklevel=6)
    return settings, notes


def are_conditions(settings: Settings, encoding: Encoding, rows: Rows) -> bool:
    """Whether the items are few, and little more than combinations of their features.

    `p_u · q_i` could then say anything of a user at no cost, and would leave selections nothing.
    """
    plain = settings.model == "bp-fm" and settings.personal and not settings.preset
    items, item = np.unique(rows.item, return_inverse=True)
    if not (plain and encoding.feedback.responds and len(items) <= (settings.k or 0)):
        return False
    if len(items) == 1:
        return encoding.feedback.trials
    means = csr_array((1 / np.bincount(item)[item], (item, np.arange(len(item)))))
    context, squares = ((means @ x).toarray() for x in (rows.context, rows.context.power(2)))
    fixed = np.isclose(context**2, squares, atol=1e-5).all(0)  # it follows from the item
    x = encoding.item_features[items].toarray() + context * fixed
    spanned = np.linalg.matrix_rank((1 + x @ x.T) ** 2)  # by features and their pairs
    return spanned >= SPANNED * len(items) and len(rows) >= 2 * settings.min_support * len(items)


def check(asked: Settings, interaction: Interaction | None) -> None:
    """Refuse parts that cannot go together, as far as that is known before the data is."""
    if interaction is not None and not isinstance(interaction, Interaction):
        raise TypeError("interaction must be an instance of a bpfis.Interaction subclass")
    in_sets = asked.likelihood == "logit" or asked.slab == "attendance"
    resolved(replace(asked, history=None), CHOICE_SETS if in_sets else RATINGS, interaction)


class Sized(NamedTuple):
    settings: Settings
    kept_sets: dict[int, Tensor]  # as in `Design`
    notes: list[str]  # for the user, on what the size has changed


def sized(
    settings: Settings,
    system: System,
    feedback: Feedback,
    design: Design,
    rows: Observations,
    team: Team,
) -> Sized:
    """The rest of the plan. The size never changes the slab or the priors."""
    count, users = (team.holders.total(size) for size in (len(rows), design.users))
    own_weights = any(x.order > 1 and not x.multiplies for x in system.lookups)
    kept, notes, entries, cells, listed = dict[int, Tensor](), list[str](), 0.0, 0.0, 0.0
    for order in () if settings.preset else (1, *system.orders):
        keys, support = _supports(design, rows, order, team)
        # Under the softmax every user meets the whole catalogue.
        each = -users * torch.expm1(-support / users) if feedback.responds else 0 * support + users
        before, first = each.cumsum(0), torch.arange(len(keys)) < FEW_SETS
        fits = (before <= FEW_CELLS) | (first & (before <= MOST_CELLS * team.size))
        if order > 1 and own_weights and settings.pairs != "exact" and not fits.all():
            kept[order] = keys[fits].sort().values.to(design.device)
            notes.append(
                f"Of {len(keys):,} {SETS[order]}, only the {int(fits.sum()):,} best supported are "
                "in the model. `pairs='exact'` keeps them all, for more time and memory."
            )
            support, each = support[fits], each[fits]
        listed += float(each.sum())
        if order == 1 or system.selects or system.listed_orders or len(system.orders) > 1:
            entries, cells = entries + float(support.sum()), cells + float(each.sum())

    if settings.refine == "auto":
        weights = (
            (design.users + design.items) * (system.k + 1) * (2 * DRAWS + 60 * settings.chains)
        )
        needed = ROW_BYTES * count + ENTRY_BYTES * entries + CELL_BYTES * settings.chains * cells
        needed, room = needed + weights, memory.allowed()
        settings = replace(
            settings, refine="gibbs" if team.size == 1 and needed <= MEMORY_SHARE * room else None
        )
        if team.size == 1 and not settings.refine:
            notes.append(
                f"Gibbs chains would need about {needed / 1e9:.0f} GB, and {room / 1e9:.0f} can be "
                "had here, so the fit is by SVI alone."
            )
    if settings.refine:  # chains draw every coin
        settings = replace(settings, pairs="auto")
    pools = not own_weights and not (settings.refine and system.coin_orders)
    if not kept:
        too_many = pools and listed > MOST_CELLS * team.size
        settings = _filled(settings, {"pairs": "pooled" if too_many else "exact"})
    if settings.structured(system):
        # An epoch is one step whatever its blocks are, so they only have to suit the device.
        size = HOST_BLOCK if design.device.type == "cpu" else DEVICE_BLOCK
        defaults: dict[str, Any] = {"learning_rate": SIZE, "batch_size": size}
        settings = replace(settings, kl_weight=1.0)
    else:
        defaults = {
            "learning_rate": 0.25,
            "kl_weight": feedback.kl_weight,
            "epochs": 5 if settings.refine else feedback.epochs,  # chains need only a start
            # The same on every device: fewer steps in an epoch would cost accuracy.
            "batch_size": min(max(count // 5, 2048), feedback.most_in_batch),
        }
    return Sized(_filled(settings, defaults), kept, notes)


def _supports(design: Design, rows: Observations, order: int, team: Team) -> tuple[Tensor, Tensor]:
    """On the host: the keys of the sets of one order, the best supported first; and their rows."""
    if rows.gated.entries:
        most = (
            SAMPLED_ENTRIES
            * len(rows)
            // int(design.entry_counts(rows, range(order, order + 1)).sum())
        )
        sample = rows.take(spaced(torch.arange(len(rows), device=design.device), most))
        keys, matrix = design.sets_in(design.gated(sample), order)
        support = matrix.columns.bincount(minlength=len(keys)).double() * len(rows) / len(sample)
    else:
        keys, matrix = design.sets_in(design.item_gated, order)
        counts = rows.item.bincount(minlength=design.items).double()
        support = sums_by(matrix.columns, counts[matrix.rows], len(keys))
    keys, place = team.holders.concatenate(keys).unique(return_inverse=True)
    support, best = sums_by(place, team.holders.concatenate(support), len(keys)).sort(
        descending=True, stable=True
    )
    return keys[best].cpu(), support.cpu()


def _filled(settings: Settings, defaults: dict[str, Any]) -> Settings:
    unset = {n: value for n, value in defaults.items() if getattr(settings, n) in (None, "auto")}
    return replace(settings, **unset)


def steps_of(settings: Settings) -> Plan:
    assert settings.epochs and settings.learning_rate and settings.kl_weight is not None
    steps = (settings.epochs, settings.learning_rate, settings.kl_weight, settings.seed)
    return Plan(*steps, learn_priors=not settings.preset, alternate=bool(settings.preset))
