"""The two-step experiment of Feher da Silva and Hare (2020), as one row for each trial."""

from pathlib import Path

import pandas as pd

from bpfis.data.datasets.records import Records, Tables

COMMIT = "4567763780a2c596fd6510af720ec468a8214a8f"
URL = f"https://github.com/carolfs/muddled_models/archive/{COMMIT}.zip"
_CARPET = (
    "03187 04862 04936 04960 09695 10951 16691 17946 23849 33765 35102 46080 53366 55027 57653 "
    "61120 63520 68012 75759 88310 92975 97543 99461 99845"
)
_SPACESHIP = (
    "01968 05136 12251 13442 14972 19470 21541 28896 36455 36495 36848 45878 62517 65532 67722 "
    "73081 74476 78906 80449 81838 99686"
)
PEOPLE = {f"c{n}": f"results/magic_carpet/choices/{n}_game.csv" for n in _CARPET.split()}
PEOPLE |= {f"s{n}": f"results/spaceship/choices/{n}.csv" for n in _SPACESHIP.split()}
COLUMNS = ("trial", "common", "choice1", "final_state", "reward", "slow")


def read(folder: Path) -> Tables:
    each = (_trials(person, folder / file) for person, file in PEOPLE.items())
    return Tables(pd.concat(each, ignore_index=True), pd.DataFrame({"item": []}))


def _trials(person: str, path: Path) -> pd.DataFrame:
    """Whether each first choice was that of the trial before, beside how that one had gone."""
    records = Records(path, COLUMNS, ",")
    now = pd.DataFrame({name: records.integers(name) for name in COLUMNS})
    if person.startswith("s"):  # the ships change places, so the choice is of a planet
        now["choice1"] = 1 * (now["final_state"] == now["common"])
    last = now.shift(fill_value=1)
    rows = {
        "user": person,
        "trial": now["trial"],
        "reward": last["reward"],
        "common": last["common"],
    }
    rows["stay"] = (now["choice1"] == last["choice1"]).astype(int)
    return pd.DataFrame(rows)[(now["slow"] == 0) & (last["slow"] == 0)]
