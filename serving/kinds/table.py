"""Which object answers for a fit."""

from bpfis.fitting.fit import Fit
from bpfis.serving.kinds.implicit import OfImplicit
from bpfis.serving.kinds.kind import Kind
from bpfis.serving.kinds.offers import OfOffers
from bpfis.serving.kinds.responses import OfClicks, OfMeasurements, OfRatings

# By `Feedback.name`
OF_FEEDBACK: dict[str, type[Kind]] = {
    "ratings": OfRatings,
    "trials": OfMeasurements,
    "clicks": OfClicks,
    "binary trials": OfClicks,
    "choices": OfImplicit,
    "repeats": OfImplicit,
    "sets": OfOffers,
}


def kind_of(fit: Fit) -> Kind:
    return OF_FEEDBACK[fit.encoding.feedback.name](fit)
