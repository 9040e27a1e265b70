"""The tables that a command names, read as its flags say."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from bpfis.cli.flags import ROLES
from bpfis.data.columns import NAMES, folded
from bpfis.data.errors import DataError, warn
from bpfis.data.tables import read_table

ID_HEADERS = {"user", "item", *(n for n in NAMES["user"] + NAMES["item"] if n.endswith("id"))}
QUOTED = {"": None, "yes": True, "no": False}
SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}


def table_file(options: Namespace, path: str, main: bool = True) -> pd.DataFrame:
    """A file, read as the flags say. Only a `main` table takes --columns that name no file."""
    columns = _flag_for(options, "columns", path, main)
    separator = _flag_for(options, "separator", path)
    if (quoted := _flag_for(options, "quoted", path)) not in QUOTED:
        raise DataError(f"--quoted is {quoted!r}; it must be yes or no")
    table = read_table(
        path,
        columns=columns.split(",") if columns else None,
        header=not columns,
        separator=SEPARATORS.get(separator, separator) or None,
        quoted=QUOTED[quoted],
        encoding=_flag_for(options, "encoding", path) or None,
    )
    if columns and {*map(folded, table[:1].to_numpy().ravel())} & ID_HEADERS:
        warn(table, "left out its first row, a header, for which --columns stands")
        return table[1:]
    return table


def _flag_for(options: Namespace, flag: str, path: str, shared: bool = True) -> str:
    """The value of a flag of the form [FILE=]VALUE that holds for `path`."""
    tables = [getattr(options, name, None) for name in ("ratings", "pairs", "validation")]
    tables += [file for name in ("items", "users") for file in getattr(options, name, None) or ()]
    common, own = "", ""
    for given in getattr(options, flag):
        name, _, value = given.rpartition("=")
        named = [
            file
            for file in tables
            if file and name and Path(name) in (Path(file), Path(Path(file).name))
        ]
        if name and not named:
            raise DataError(f"--{flag} {given}: {name} is not one of this command's tables")
        if path in named:
            own = value
        elif shared and not name:
            common = given
    return own or common


def main_file(options: Namespace) -> Any:
    """The table of rows. A folder stays a path, of which a worker can read just its own part."""
    folder = Path(options.ratings).expanduser().is_dir()
    return options.ratings if folder else table_file(options, options.ratings)


def feature_files(options: Namespace, paths: list[str] | None) -> list[pd.DataFrame] | None:
    return [table_file(options, path, main=False) for path in paths] if paths else None


def column_keywords(options: Namespace) -> dict[str, Any]:
    """The flags about columns, as keywords of a fit."""
    columns = {role: getattr(options, f"{role}_column") for role in ROLES}
    columns |= {
        name: getattr(options, name)
        for name in ("choice_set", "context", "unrated", "skip_missing")
    }
    weight = options.weight_column
    if options.event_weights:
        if weight is None:
            raise DataError("--event-weights needs --weight-column, the column of the events")
        weight = {weight: dict(options.event_weights)}
    return columns | {"kinds": dict(options.kinds or ()), "weight": weight}
