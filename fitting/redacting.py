"""Taking text that was one user's out of a fit: categories, their id as one, and quoted cells."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from bpfis.data.cells.values import key_of
from bpfis.data.columns import words_of
from bpfis.data.encoding import Encoding
from bpfis.data.encoding.fields import Field, spelling
from bpfis.fitting.fit import Fit

# A short number is taken for a user's id only in a column with such a word in its name.
_PEOPLE = {"user", "by", "referrer", "referral", "inviter", "friend", "partner", "parent", "owner"}
_PEOPLE |= {"manager", "seller", "author", "creator", "customer", "member", "sender", "recipient"}
SHORT = 4  # digits


def holders(fit: Fit) -> np.ndarray:
    """(features,): how many users have each, as their own or in a row. Infinite if unknown."""
    encoding, units = fit.encoding, fit.tensorizer
    rows, side = units.rows(encoding, fit.posterior.rows), encoding.features["side"].to_numpy()
    each = abs(encoding.user_features)
    for part in (x for x in (rows, encoding.spare) if x):
        of_users = np.ones(len(part)), (part.user, np.arange(len(part)))
        each = each + csr_array(of_users, (each.shape[0], len(part))) @ abs(part.context)
    counts = (each > 0).sum(0).astype(float)
    counts[(side == "item") | ((side == "context") & (not fit.whole))] = np.inf
    counts[units.constant] = np.inf
    return counts


def redacted(fit: Fit, features: np.ndarray, users: Collection[object] = ()) -> Fit:
    """With other names for the categories that a mask marks, and for any that name `users`."""
    encoding, fields, start = fit.encoding, list[Field](), 0
    table, ids = encoding.features.copy(), {spelling(key_of(user)) for user in users}
    named = fit.settings.pi1 if isinstance(fit.settings.pi1, dict) else {}
    for field in encoding.fields:
        values = list(field.values)
        for place, value in enumerate(() if field.numeric else values):
            gone = features[start + place] or _names(value, ids, field, encoding)
            if gone and table["name"][start + place] not in named:
                values[place] = f"(erased {place + 1})"
                table.loc[start + place, "name"] = f"{field.column}={values[place]}"
        fields.append(replace(field, values=tuple(values)))
        start += field.width
    notes = encoding.columns["note"].str.replace(r"(?s) such as .* read as", " read as", regex=True)
    columns = encoding.columns.assign(note=notes)
    encoding = replace(encoding, fields=tuple(fields), features=table, columns=columns)
    return replace(fit, encoding=encoding)


def _names(value: str, ids: set[str], field: Field, encoding: Encoding) -> bool:
    if spelling(value) not in ids:
        return False
    people = _PEOPLE | {*words_of(encoding.roles["user"])} - {"id"}
    return not value.isdigit() or len(value) > SHORT or bool(people & {*words_of(field.column)})
