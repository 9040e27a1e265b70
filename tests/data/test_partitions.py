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


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(DataError, match="no Parquet files"):
        Partitions(tmp_path)


def test_parts_are_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2, 1):
        pd.DataFrame({"part": [number]}).to_parquet(tmp_path / f"part-{number}.parquet")
    assert Partitions(tmp_path).whole()["part"].tolist() == [1, 2, 10]


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/a", "metadata/v1.metadata.json"])
def test_a_table_with_a_log_of_deletions_is_refused(tmp_path, log):
    pd.DataFrame({"user": [1]}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    with pytest.raises(DataError, match="files also hold deleted rows"):
        Partitions(tmp_path)


@pytest.mark.parametrize("writer", ["polars", "views"])
def test_folders_of_other_libraries(tmp_path, writer):
    import polars as pl
    import pyarrow as pa
    import pyarrow.parquet

    rows = {"user": ["a", "b", "c"], "item": ["x", "y", "x"], "year": [2020, 2020, 2021]}
    if writer == "polars":
        frame = pl.DataFrame(rows, schema_overrides={"item": pl.Categorical})
        frame.write_parquet(tmp_path, partition_by="year")
    else:
        types = {"user": pa.string_view(), "item": pa.string_view(), "year": pa.int64()}
        pyarrow.parquet.write_table(pa.table(rows, pa.schema(types)), tmp_path / "a.parquet")
    assert Partitions(tmp_path).whole().to_dict("list") == rows
    assert Partitions(tmp_path).shard(0, 1)[0].to_dict("list") == rows
