"""A study as files, and as a cell of a notebook."""

import base64
import hashlib
import html
import io
import json
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from bpfis.analysis.report.page import write_report
from bpfis.analysis.tables.inference_data import inference_data, write_netcdf
from bpfis.data.atomic import replacing
from bpfis.data.errors import DataError
from bpfis.data.tables import significant, write_csv
from bpfis.serving.reporting import health
from bpfis.storage import models
from bpfis.studies.study import Findings, noting_warnings

FORMATS = ("png", "pdf", "svg")
WRITTEN = ".bpfis-run.json"  # the files that the last run wrote, with their digests
UNSAFE = r"[^\w=.-]+"  # in a file's name
IN_NOTEBOOK = 10  # discoveries


def check_folder(out: Path, overwrite: bool) -> None:
    for path in (out, *out.parents):
        if path.exists() and not path.is_dir():
            raise DataError(f"{path} is a file; name a folder")
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise DataError(f"{out} is not empty; name another folder, or pass `overwrite=True`")


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:])


class Folder:
    """A run replaces or deletes only the files that an earlier run wrote."""

    def __init__(self, path: Path) -> None:
        self.path, self.written, self.earlier = path, list[Path](), dict[str, str]()
        path.mkdir(parents=True, exist_ok=True)
        # An earlier release kept no list, so its files are replaced, and none is deleted.
        self.unlisted = all((path / name).exists() for name in ("metrics.json", "model.bpfis"))
        if (path / WRITTEN).exists():
            self.earlier, self.unlisted = json.loads((path / WRITTEN).read_text()), False

    def file(self, name: str) -> Path:
        """Where to write it: under another name, if a file of the user's is in the way."""
        path = self.path / name
        while path.exists() and path.name not in self.earlier and not self.unlisted:
            path = path.with_stem(f"{path.stem}.run")
        if path.name != name:
            warnings.warn(
                f"{self.path / name} is not a run's, so it stays; see {path.name}", stacklevel=4
            )
        self.written.append(path)
        return path

    def close(self, whole: bool) -> None:
        """If the run is `whole`, delete what is left of the last, unless it has been edited."""
        found = {path.name: _digest(path) for path in self.written if path.exists()}
        for name, digest in self.earlier.items() if whole else ():
            path = self.path / Path(name).name
            if name not in found and path.is_file() and _digest(path) == digest:
                path.unlink()
        with replacing(self.path / WRITTEN) as scratch:
            scratch.write_text(json.dumps(found if whole else self.earlier | found, indent=2))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(
    found: Findings, out: Path, formats: Sequence[str], spelt: Callable[[str], str] = str
) -> None:
    """`spelt` rewrites the advice in a sentence, as for the command line."""
    for kind in (kind for kind in formats if kind not in FORMATS):
        raise ValueError(f"{kind!r} is not a format of figures; choose from {', '.join(FORMATS)}")
    folder, whole = Folder(out), False
    try:
        _write(found, folder.file, formats, spelt)
        whole = True
    finally:
        folder.close(whole)


def _write(
    found: Findings,
    file: Callable[[str], Path],
    formats: Sequence[str],
    spelt: Callable[[str], str],
) -> None:
    fit, report, conclusion = found.fit, found.report, [*map(spelt, found.checks.conclusion)]
    models.save(fit, file("model.bpfis"))
    with replacing(file("metrics.json")) as scratch:
        scratch.write_text(json.dumps(found.metrics | {"conclusion": conclusion}, indent=2) + "\n")
    tables = {
        "discoveries": found.checks.discoveries,
        "population": report.population,
        "inclusion": report.inclusion,
        "pairs": report.pairs,
        "triples": report.triples,
        "recommendations": report.recommendations if fit.encoding.has_items else None,
        "part_worths": report.part_worths,
        "importance": report.importance,
        "curves": fit.curves,
        "groups": report.membership,
        "comparison": found.comparison and found.comparison.table,
    }
    for name, table in tables.items():
        if table is not None:
            write_csv(significant(table, 4), file(f"{name}.csv"))
    for name, figure in found.figures.items():
        for kind in formats:
            save_figure(figure, file(f"{name}.{kind}"))
    warned = list(found.warned)
    with noting_warnings(warned):
        users = fit.known(found.users) if found.users else fit.posterior.rows.user.unique()[:3]
        chains = max(fit.settings.chains, 2) if fit.posterior.sampled else 4
        export = inference_data(fit.posterior, fit.labels, users, chains, found.draws, logged=True)
        write_netcdf(export, file("posterior.nc"))
        # Only the first prior's chains were logged. These are all made alike, for `az.compare`.
        for name, one in found.comparison.models.items() if found.comparison else ():
            export = inference_data(one.posterior, one.labels, users, chains, found.draws)
            write_netcdf(export, file(f"posterior-{re.sub(UNSAFE, '_', name)}.nc"))
    notes = [(level, spelt(text)) for level, text in health(fit, warned, found.checks.supported)]
    write_report(replace(report, health=notes, conclusion=conclusion), file("report.html"))


def as_html(found: Findings) -> str:
    """The conclusion, the accuracy, the case study and the surest discoveries."""
    first, *rest = map(html.escape, found.checks.conclusion)
    lines = [f"<b>{html.escape(k)}</b>: {html.escape(v)}" for k, v in found.accuracy.items()]
    if found.comparison:
        lines.append(f"<b>Priors</b>: {html.escape(found.comparison.verdict)}")
    parts = [f"<h3>{html.escape(found.report.title)}</h3><p><b>{first}</b></p>"]
    parts += [*(f"<p>{sentence}</p>" for sentence in rest), f"<p>{'<br>'.join(lines)}</p>"]
    if figure := found.figures.get("case_study"):
        figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        parts.append(f'<img alt="The case study" style="max-width:100%" src="{source}">')
    if len(table := found.checks.discoveries.head(IN_NOTEBOOK)):
        parts.append(table.to_html(index=False, float_format="{:.2f}".format, border=0))
    # These classes keep MathJax from reading a title's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
