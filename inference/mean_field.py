"""A whole fit by the mean-field guide, which is run and ended as a `StructuredFit` is."""

from bpfis.inference.posterior import Variational
from bpfis.inference.structured.choice_rates import with_learned_rates
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.inference.validation import Validation


class MeanFieldFit(Trainer):
    def __init__(
        self, start: Variational, blocks: Blocks, plan: Plan, check: Validation | None
    ) -> None:
        """It changes the guide of `start`, whose rows may be more than those of `blocks`."""
        super().__init__(start.fitted, blocks, plan)
        self.start, self.check = start, check
        if check is not None:
            self.validate = lambda guide: check(start.with_guide(guide))
            self.margin, self.stride = check.margin, check.stride

    def posterior(self) -> Variational:
        found = self.start.with_guide(self.guide.collected(self.team))
        found = found.with_cold_items(found.item_counts)
        return with_learned_rates(found, len(self.records), self.team.holders)
