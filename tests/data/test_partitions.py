"""A folder of Parquet files, whole and by shard."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data.errors import DataError
from bpfis.data.tables import partitions
from bpfis.data.tables.partitions import Partitions, hashes


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"user": random.integers(300, size=3000), "year": np.repeat(["007", "07", "7"], 1000)}
    )
    return rows.assign(item=random.zipf(1.5, 3000), rating=random.integers(1, 6, 3000))


@pytest.fixture(scope="module")
def folder(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows")
    rows.to_parquet(path, partition_cols=["year"])
    (path / "_SUCCESS").touch()
    return path


def test_a_folder_is_one_table_with_its_partitions_as_a_column(rows, folder):
    whole = Partitions(folder).whole().astype({"year": str})
    pd.testing.assert_frame_equal(whole[rows.columns], rows, check_dtype=False)


@given(st.integers(1, 7))
def test_shards_hold_every_row_once_and_each_user_whole(rows, folder, count):
    shards = [Partitions(folder).shard(number, count)[0] for number in range(count)]
    joined = pd.concat(shards).sort_index()[rows.columns].astype({"year": str})
    pd.testing.assert_frame_equal(joined, rows, check_dtype=False)
    assert sum(shard["user"].nunique() for shard in shards) == rows["user"].nunique()
    assert max(map(len, shards)) < 1.5 * len(rows) / count


def test_every_shard_gets_one_small_sample_that_shows_every_item(rows, folder, monkeypatch):
    monkeypatch.setattr(partitions, "SAMPLE", 200)
    monkeypatch.setattr(partitions, "BATCH", 128)
    first, second = (Partitions(folder).shard(number, 2)[1] for number in range(2))
    pd.testing.assert_frame_equal(first, second)
    assert set(first["item"]) == set(rows["item"]) and len(first) < 700


def test_a_users_shard_follows_their_id_however_it_is_typed():
    assert hashes([123456789, 123456789.0, "123456789", " 123456789"]).tolist() == [0xCBF43926] * 4


def test_whole_numbers_in_one_file_do_not_round_anothers(tmp_path):
    for name, rating in (("a", 4), ("b", 3.5)):
        pd.DataFrame({"user": [1], "item": [2], "rating": [rating]}).to_parquet(tmp_path / name)
    assert Partitions(tmp_path).whole()["rating"].tolist() == [4, 3.5]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (pd.DataFrame({"user": [1], "film": [2]}), "b.parquet: of it and .* one lacks 'film'"),
        (pd.DataFrame({"user": ["x"], "item": [2]}), "b.parquet: cannot be read as part of one"),
        (None, "b.parquet: cannot be read as part of one"),
    ],
)
def test_a_file_that_does_not_belong_is_named(tmp_path, second, message):
    pd.DataFrame({"user": [1], "item": [2]}).to_parquet(tmp_path / "a.parquet")
    if second is None:
        (tmp_path / "b.parquet").write_text("user,item\n1,2\n")
    else:
        second.to_parquet(tmp_path / "b.parquet")
    with pytest.raises(DataError, match=message):
        Partitions(tmp_path).whole()


def test_an_empty_folder_and_a_file_are_refused(tmp_path):
    with pytest.raises(DataError, match="no Parquet files"):
        Partitions(tmp_path)
    with pytest.raises(DataError, match="or a folder of Parquet files"):
        Partitions(tmp_path / "ratings.csv")
