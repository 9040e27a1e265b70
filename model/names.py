"""The names by which settings ask for parts. It imports no part, so that `--help` is quick."""

from pkgutil import resolve_name
from typing import Any

LIKELIHOODS = {
    "normal": "likelihoods.normal:Normal",
    "ordinal": "likelihoods.ordinal:Ordinal",
    "bernoulli": "likelihoods.bernoulli:Bernoulli",
    "softmax": "likelihoods.softmax:Softmax",
    "logit": "likelihoods.logit:Logit",
}
SLABS = {
    "embedding": "slabs:Slab",
    "independent": "slabs:Independent",
    "personal": "slabs:Personal",
    "attendance": "attendance:Attendance",
}
SYSTEMS = {
    "bp-fm": "systems:BP_FM",
    "bp-nfm": "systems:BP_NFM",
    "fis": "systems:FIS",
    "fm": "systems:FM",
    "nfm": "systems:NFM",
    "afm": "systems:AFM",
    "sfm": "systems:SFM",
    "laplace-fm": "systems:LAPLACE_FM",
    "pfm": "systems:PFM",
    "poly2": "systems:POLY2",
    "linear": "systems:LINEAR",
}


def part(table: dict[str, str], name: str) -> Any:
    return resolve_name(f"bpfis.model.{table[name]}")
