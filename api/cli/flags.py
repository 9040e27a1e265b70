"""The command line's grammar. It imports nothing heavy, so that `--help` is quick."""

import argparse
import ast
import re
import shlex
from typing import Any, NoReturn

from bpfis.cli.setting_flags import NAMES, add_settings
from bpfis.settings import SWAPPED

DATASETS = (
    "movielens",
    "lastfm",
    "movielens-hetrec",
    "delicious",
    "movielens-100k",
    "movielens-1m",
    "movielens-25m",
    "anime",
    "camera",
    "two-step",
    "yogurt",
    "cracker",
    "train",
    "grocery",
)
PROTOCOLS = (
    "leave-one-out",
    "random",
    "last-item",
    "time",
    "cold-items",
    "cold-users",
    "next-occasion",
)
TABLE = "CSV, TSV, JSON Lines, Parquet or a folder of it, or a workbook: book.xlsx#Sheet"
ROLES = ("user", "item", "response", "time")

# The flag of each Python argument that advice may name.
_FLAGS = {
    **{name: name.replace("_", "-") for name in NAMES},
    **{name: name for name in ("columns", "separator", "encoding", "context", "kinds", "unrated")},
    **{"draws": "draws", "rank_by": "rank-by", "probabilities": "probabilities"},
    **{"weight": "weight-column", "quoted": "quoted"},
    **{"overwrite": "overwrite", "match_density": "match-density", "choice_set": "choice-set"},
    **{role: f"{role}-column" for role in ROLES},
    **{"validation": "validation", "mirror": "mirror", "data_dir": "data-dir"},
    **{"skip_missing": "skip-missing", "user_features": "users", "item_features": "items"},
}
_ARGUMENT = re.compile(rf"`(?:header=False, )?({'|'.join(_FLAGS)})=([^`]*)`")


def in_flags(message: str) -> str:
    """A message whose Python arguments, such as `unrated=[0]`, are spelt as flags."""

    def flag(found: re.Match[str]) -> str:
        name = _FLAGS[found[1]]
        if name == "columns" and (file := re.match(r"(.+?)(, line \d+)?: ", message)):
            return f"--columns {shlex.quote(file[1])}=NAME,NAME,..."
        try:
            value = ast.literal_eval(found[2] or "True")
        except (SyntaxError, ValueError):
            value = found[2]
        if not found[2] and name in (
            "sweeps",
            "draws",
            "weight-column",
            "items",
            "min-support",
            "choice-set",
        ):
            return f"--{name}"
        if name == "quoted":
            return f"--quoted {'yes' if value else 'no'}"
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        if isinstance(value, dict):
            value = [f"{column}={kind}" for column, kind in value.items()]
        values = shlex.join(map(str, value if isinstance(value, list) else [value]))
        return f"--{name} {values or 'with no value'}"

    return _ARGUMENT.sub(flag, message)


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form COLUMN=VALUE")
    return name, value


def event_weight(text: str) -> tuple[str, float]:
    event, _, weight = text.rpartition("=")
    if event and re.fullmatch(r"\d+\.?\d*|\.\d+", weight):
        return event, float(weight)
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form EVENT=WEIGHT, as in cart=2.5")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working as soon as a like flag was added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _add_settings(command: Parser, names: tuple[str, ...] = NAMES, **special: dict) -> None:
    command.add_argument("--quiet", action="store_true", help="show no progress")
    add_settings(command, names, **special)


def _add_source(command: Parser) -> None:
    command.add_argument("--data-dir", metavar="DIR", help="where data sets are, before BPFIS_DATA")
    command.add_argument("--mirror", metavar="URL", help="download from here, not from GroupLens")


def _add_tables(command: Parser) -> None:
    for side in ("item", "user"):
        text = f"a table of {side} features; may be repeated"
        command.add_argument(f"--{side}s", action="append", metavar="FILE", help=text)


def _add_reading(command: Parser, fits: bool = True, roles: bool = True) -> None:
    group = command.add_argument_group(
        "reading tables", "FILE= before a value limits it to that file, and lets the flag repeat."
    )
    for name, value, text in (
        ("columns", "A,B,C", "name the columns of a file with no header (default: the main table)"),
        ("separator", "TEXT", "between cells, such as ';', tab or space (default: detected)"),
        ("quoted", "yes|no", "whether quotation marks enclose cells (default: detected)"),
        ("encoding", "NAME", "of the text, such as cp1251 (default: detected)"),
    ):
        how: dict[str, Any] = {"action": "append", "default": [], "metavar": f"[FILE=]{value}"}
        group.add_argument(f"--{name}", help=text, **how)
    if not roles:
        return
    for role in ROLES:
        unused = "" if fits or role in ("user", "item") else " (not needed here)"
        text = f"the column of the {role}{unused}"
        group.add_argument(f"--{role}-column", metavar="NAME", help=text)
    text = "leave out rows with no user, item or response"
    group.add_argument("--skip-missing", action="store_true", help=text)
    if not fits:
        return
    text = "for choices among offers: the column that a user's rows share if offered together"
    group.add_argument("--choice-set", metavar="NAME", help=text)
    text = "leave out rows with this response; with no value, every number is a rating"
    group.add_argument("--unrated", type=float, nargs="*", metavar="VALUE", help=text)
    text = "implicit feedback's counts, strengths or event types; or a survey's sampling weights"
    group.add_argument("--weight-column", metavar="NAME", help=text)
    text = "what each event type in that column weighs"
    events: dict[str, Any] = {"type": event_weight, "nargs": "+", "metavar": "EVENT=WEIGHT"}
    group.add_argument("--event-weights", action="extend", help=text, **events)
    text = "the columns that are context"
    group.add_argument("--context", nargs="*", metavar="COLUMN", help=text)
    text = "read a column as categorical, multi-valued, numeric or ignored"
    how = {"action": "extend", "type": assignment, "nargs": "+", "metavar": "COLUMN=KIND"}
    group.add_argument("--kinds", help=text, **how)


def _add_context(command: Parser) -> None:
    how: dict[str, Any] = {"type": assignment, "nargs": "+", "metavar": "COLUMN=VALUE"}
    command.add_argument("--context", default=[], help="the context to score in", **how)


def parser() -> Parser:
    top = Parser(prog="bpfis", description="Learn which features, and pairs, matter to each user.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, model: bool = False) -> Parser:
        added = commands.add_parser(name, help=text, description=text)
        if model:
            added.add_argument("path", metavar="MODEL", help="a file that `bpfis fit` wrote")
            added.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
        return added

    run = command("run", "a whole study of your own tables, or of a public or planted data set")
    run.add_argument("ratings", nargs="?", metavar="RATINGS", help=TABLE)
    items = "a table of item features; may be repeated"
    run.add_argument("--items", action="append", metavar="FILE", help=items)
    users = "files of user features, and the ids of users to draw"
    run.add_argument("--users", action="extend", nargs="+", metavar="FILE|ID", help=users)
    instead = "in place of RATINGS (default: movielens)"
    run.add_argument("--dataset", choices=(*DATASETS, "synthetic"), help=instead)
    _add_source(run)
    implicit = "treat a data set's ratings of 3 in 5 and over as choices"
    run.add_argument("--implicit", action="store_true", help=implicit)
    run.add_argument("--features", nargs="+", metavar="NAME", help="the features to draw")
    control = "fit once more with features dealt to the wrong items, and count its discoveries"
    run.add_argument("--control", action="store_true", help=control)
    formats: dict[str, Any] = {"nargs": "+", "choices": ("png", "pdf", "svg"), "default": ["png"]}
    run.add_argument("--formats", help="of the figures (default: png)", **formats)
    drawn = "the most in each chain of posterior.nc (default: 480; of a guide, 100)"
    run.add_argument("--draws", type=int, metavar="N", help=drawn)
    run.add_argument("--match-density", action="store_true", help="compare priors at equal density")
    run.add_argument("--out", metavar="DIR", help="default: a new folder under runs/")
    run.add_argument("--overwrite", action="store_true", help="replace an earlier run in --out")
    several = {"nargs": "+", "help": "the prior on pairs (default: weak); several are compared"}
    slabs = {"nargs": "+", "help": "what lies under the gates (default: personal); likewise"}
    _add_reading(run)
    lists: dict[str, Any] = {name: {"nargs": "+"} for name in SWAPPED}
    _add_settings(run, heredity=several, slab=slabs, **lists)

    fit = command("fit", "fit your own tables, and save the model")
    fit.add_argument("ratings", metavar="RATINGS", help=TABLE)
    _add_tables(fit)
    fit.add_argument("--out", required=True, metavar="MODEL", help="the file to write")
    fit.add_argument("--overwrite", action="store_true", help="replace MODEL if it exists")
    fit.add_argument("--validation", metavar="FILE", help="rows on which to stop early")
    _add_reading(fit)
    _add_settings(fit)

    update = command("update", "go on from a saved model with more rows", model=True)
    update.add_argument("ratings", nargs="?", metavar="ROWS", help="with the fit's columns")
    _add_tables(update)
    update.add_argument("--out", required=True, metavar="FILE", help="the file to write")
    update.add_argument("--overwrite", action="store_true", help="replace FILE, which may be MODEL")
    _add_reading(update, roles=False)

    ids: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "ID"}
    forget = command("forget", "erase users from a saved model, in place", model=True)
    forget.add_argument("--user", required=True, **ids)

    predict = command("predict", "predict (user, item) pairs, with intervals", model=True)
    predict.add_argument("pairs", metavar="PAIRS")
    _add_reading(predict, fits=False)
    predict.add_argument("--level", type=float, default=0.9, help="of the interval (default: 0.9)")
    predict.add_argument("--probabilities", action="store_true", help="of each ordinal level")

    recommend = command("recommend", "list each user's best unseen items", model=True)
    recommend.add_argument("--user", help="default: every user", **ids)
    recommend.add_argument("-k", type=int, default=10, help="items for each user (default: 10)")
    recommend.add_argument("--candidates", help="rank only these items", **ids)
    recommend.add_argument("--exclude", help="leave out these items", **ids)
    seen = recommend.add_mutually_exclusive_group()
    seen.add_argument("--include-seen", action="store_true", help="list what they have had too")
    only: dict[str, Any] = {"dest": "include_seen", "action": "store_const", "const": "only"}
    seen.add_argument("--only-seen", help="list nothing else", **only)
    recommend.add_argument("--thompson", action="store_true", help="rank by one posterior draw")
    recommend.add_argument("--seed", type=int, help="of --thompson")
    orders = ("auto", "score", "choose", "like", "chance")
    text = "the column to order by (default: chance for ratings, else score)"
    recommend.add_argument("--rank-by", choices=orders, default="auto", help=text)
    recommend.add_argument("--reasons", action="store_true", help="add a plain reason to each")
    _add_context(recommend)

    similar = command("similar", "list the neighbours of some items or users", model=True)
    either = similar.add_mutually_exclusive_group(required=True)
    either.add_argument("--item", **ids)
    either.add_argument("--user", **ids)
    similar.add_argument("-k", type=int, default=10, help="neighbours of each (default: 10)")

    audience = command("audience", "list the best users who have not had an item", model=True)
    audience.add_argument("--item", required=True, metavar="ID")
    audience.add_argument("-k", type=int, default=10, help="users (default: 10)")
    _add_context(audience)

    export = command("export", "write a model for serving, or vectors for an index", model=True)
    export.add_argument("--serving", metavar="FILE", help="the model without its responses")
    export.add_argument("--vectors", metavar="DIR", help="for users.csv and items.csv")
    export.add_argument("--dimensions", type=int, default=128, help="of vectors (default: 128)")
    export.add_argument("--overwrite", action="store_true", help="replace files that exist")

    explain = command("explain", "take one score apart", model=True)
    explain.add_argument("--user", required=True, metavar="ID")
    explain.add_argument("--item", metavar="ID", help="in a choice study, give --context instead")
    _add_context(explain)

    inclusion = command("inclusion", "list users' inclusion probabilities", model=True)
    inclusion.add_argument("--user", help="default: every user", **ids)
    inclusion.add_argument("--order", type=int, default=1, help="2 for pairs, 3 for triples")
    inclusion.add_argument("--sweeps", type=int, help="of the sampler, for each user")
    inclusion.add_argument(
        "--fdr", type=float, help="only what matters, at this false-discovery rate"
    )

    report = command("report", "write one HTML file in which to explore a model", model=True)
    report.add_argument("--out", metavar="FILE", help="default: MODEL, ending in .html")
    report.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    report.add_argument("--user", help="default: as many users as fit", **ids)

    evaluate = command("evaluate", "judge lists and ratings on held-out rows, beside baselines")
    evaluate.add_argument(
        "ratings",
        nargs="?",
        metavar="INTERACTIONS",
        help="ratings; or choices, of which non-clicks and returns are left out",
    )
    evaluate.add_argument("--dataset", choices=DATASETS, help="a public set instead")
    _add_source(evaluate)
    _add_tables(evaluate)
    _add_reading(evaluate)
    evaluate.add_argument("--protocol", choices=PROTOCOLS, default=PROTOCOLS[0])
    evaluate.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    evaluate.add_argument(
        "--cutoff", type=int, default=10, metavar="N", help="of lists (default: 10)"
    )
    evaluate.add_argument("--implicit", action="store_true", help="treat ratings as choices")
    scorer = "also evaluate a system of your own; may be repeated"
    evaluate.add_argument(
        "--scorer", action="append", default=[], metavar="MODULE:FUNCTION", help=scorer
    )
    names = tuple(name for name in NAMES if name not in ("seed", "likelihood"))
    _add_settings(evaluate, names, model={"nargs": "+"})

    study = command("study", "reproduce the paper's study; it resumes when interrupted")
    study.add_argument(
        "--datasets",
        nargs="+",
        choices=DATASETS[: DATASETS.index("camera")],
        default=["movielens", "lastfm"],
    )
    _add_source(study)
    study.add_argument("--systems", nargs="+", metavar="NAME", help="default: all of them")
    study.add_argument("--seeds", type=int, nargs="+", help="default: 0 1 2")
    sizes = "embedding sizes; the tables use the first (default: 64 128 256)"
    study.add_argument("--sizes", type=int, nargs="+", metavar="K", help=sizes)
    study.add_argument("--max-users", type=int, metavar="N", help="rank for a sample of N users")
    study.add_argument("--quick", action="store_true", help="a tiny version that checks the steps")
    study.add_argument("--out", metavar="DIR", help="default: runs/study, or runs/study-quick")
    _add_settings(study, ("epochs", "device"))
    return top
