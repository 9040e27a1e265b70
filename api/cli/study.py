"""The command that runs the paper's study."""

from argparse import Namespace
from pathlib import Path

from bpfis.cli.setting_flags import chosen_settings
from bpfis.data import datasets
from bpfis.studies import paper


def study(options: Namespace) -> None:
    quick = options.quick
    plan = paper.Experiments(
        Path(options.out or ("runs/study-quick" if quick else "runs/study")),
        options.seeds or ([0] if quick else [0, 1, 2]),
        options.sizes or ([4, 8] if quick else [64, 128, 256]),
        options.max_users,
        ({"epochs": 3, "min_support": 20} if quick else {}) | chosen_settings(options),
        quick,
    )
    sets = (datasets.load(name, options.data_dir, options.mirror) for name in options.datasets)
    paper.carry_out(plan, sets, options.systems or list(paper.SYSTEMS))
    for name, table in paper.tables(plan, options.datasets):
        print(f"{name}\n{table.to_string()}\n")
    paper.draw(plan, options.datasets)
    print(f"Wrote {plan.out}")
