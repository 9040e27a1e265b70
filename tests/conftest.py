import os
from pathlib import Path

import pytest
from hypothesis import settings

# The suite runs in parallel processes, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which determinism on a GPU needs

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """ArviZ writes a stamp on its first import of a day, which fails if two workers do at once."""
    from bpfis.analysis.tables.inference_data import arviz

    arviz()


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds ml-latest-small and hetrec2011-lastfm-2k."""
    folder = os.environ.get("BPFIS_DATA")
    if not folder or not (Path(folder) / "ml-latest-small").is_dir():
        pytest.skip("BPFIS_DATA does not point at the real data sets")
    return Path(folder)
