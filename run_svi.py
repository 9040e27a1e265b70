"""Fit BP-FM to a data set and draw each user's selections: python run_svi.py --dataset movielens"""

import sys

if __name__ == "__main__":
    try:
        from bpfis.cli import main
    except ModuleNotFoundError:
        sys.exit("error: bpfis is not installed; run: pip install '.[offline]'")
    sys.exit(main(["run", *sys.argv[1:]]))
