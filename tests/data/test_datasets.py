import re

import pandas as pd
import platformdirs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data import datasets
from bpfis.data.datasets import Dataset, load
from bpfis.data.errors import DataError

CSV = {
    "movies.csv": 'movieId,title,genres\n1,"Lake, The (1995) ",Drama|War\n'
    "2,Untitled,(no genres listed)\n3,Serial (2006–2007),Drama\n",
    "ratings.csv": "userId,movieId,rating,timestamp\n1,1,3.0,9\n1,2,2.5,8\n2,3,5.0,1500000000\n",
    "tags.csv": "userId,movieId,tag,timestamp\n1,1,NA,5\n",
}
DATE = "date_day\tdate_month\tdate_year\tdate_hour\tdate_minute\tdate_second"
HETREC_MOVIELENS = {
    "movies.dat": 'id\ttitle\tyear\n1\t"Été\t1987\n2\tTwo\t\\N\n',
    "movie_genres.dat": "movieID\tgenre\n1\tDrama\n1\tWar\n",
    "tags.dat": "id\tvalue\n7\tcafé\n",
    "user_taggedmovies.dat": f"userID\tmovieID\ttagID\t{DATE}\n75\t1\t7\t2\t1\t1970\t1\t2\t3\n",
    "user_ratedmovies.dat": f"userID\tmovieID\trating\t{DATE}\n75\t1\t4.5\t2\t1\t1970\t1\t2\t3\n",
}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty cache, and a download that fails the test."""
    monkeypatch.delenv("BPFIS_DATA", raising=False)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *a, **k: tmp_path / "cache")
    monkeypatch.setattr(
        datasets.catalogue, "downloaded", lambda *a: pytest.fail("it tried to download")
    )


def write(folder, files, encoding="utf-8"):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding=encoding)
    return folder.parent


def rows(frame):
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "folder", "edition"),
    [
        ("movielens", "ml-latest-small", "ml-latest-small (2017)"),
        ("movielens-25m", *["ml-25m"] * 2),
    ],
)
def test_csv_editions(tmp_path, name, folder, edition):
    data = load(name, write(tmp_path / folder, CSV))
    assert data.edition == edition
    assert rows(data.items) == [
        [1, "Lake, The (1995)", ["Drama", "War"], "1990s"],
        [2, "Untitled", [], None],
        [3, "Serial (2006–2007)", ["Drama"], "2000s"],
    ]
    assert rows(data.tags) == [[1, 1, "NA", 5]]
    assert rows(data.implicit().interactions) == [[1, 1, 9], [2, 3, 1500000000]]


def test_movielens_100k(tmp_path):
    files = {
        "u.item": f"1|Misérables (1995)|01-Jan-1995||link|0|1|{'0|' * 16}1\n"
        f"2|unknown||||1{'|0' * 18}\n",
        "u.data": "5\t2\t3\t881250949\n",
        "u.user": "5|24|M|technician|85711\n6|56|F|other|T8H1N\n",
    }
    data = load("movielens-100k", write(tmp_path / "ml-100k", files, "latin-1"))
    assert rows(data.items) == [
        [1, "Misérables (1995)", ["Action", "Western"], "1990s"],
        [2, "unknown", [], None],
    ]
    assert rows(data.interactions) == [[5, 2, 3.0, 881250949]]
    assert rows(data.users) == [[5, "M", "18-24", "technician"], [6, "F", "56+", "other"]]


@pytest.mark.parametrize(
    ("title", "decade"),
    [("Lake (1995) (V)", "1990s"), ("1984 (1956)", "1950s"), ("Years (2006–2007)", "2000s")],
)
def test_the_decade_is_that_of_the_year_at_the_end(tmp_path, title, decade):
    files = {"movies.dat": f"1::{title}::War\n", "ratings.dat": "1::1::5::9\n"}
    place = write(tmp_path / "ml-1m", files | {"users.dat": "1::F::1::10::4\n"}, "utf-8")
    assert load("movielens-1m", place).items["decade"].tolist() == [decade]


def test_movielens_1m(tmp_path):
    files = {
        "movies.dat": "1::Cité: Two, The (1979)::Children's|Comedy\n",
        "ratings.dat": "1::1::5::978300760\n",
        "users.dat": "1::F::1::10::48067\n2::M::25::20::02460-1\n",
    }
    data = load("movielens-1m", write(tmp_path / "ml-1m", files, "latin-1"))
    assert rows(data.items) == [[1, "Cité: Two, The (1979)", ["Children's", "Comedy"], "1970s"]]
    assert rows(data.interactions) == [[1, 1, 5.0, 978300760]]
    assert rows(data.users) == [[1, "F", "under 18", "K-12 student"], [2, "M", "25-34", "writer"]]
    assert "tags" not in data.features()[0]


def test_hetrec_movielens(tmp_path):
    place = write(tmp_path / "hetrec2011-movielens-2k-v2", HETREC_MOVIELENS, "latin-1")
    data = load("movielens-hetrec", place)
    assert rows(data.items) == [[1, '"Été', ["Drama", "War"]], [2, "Two", []]]
    assert rows(data.interactions) == [[75, 1, 4.5, 86400 + 3600 + 120 + 3]]
    assert rows(data.tags) == [[75, 1, "café", 90123]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2\t1\t1970", "31\t2\t1970", "line 2: date_day '31' is not part of a valid date"),
        ("date_hour", "hours", "no column named 'date_hour'"),
    ],
)
def test_bad_dates(tmp_path, old, new, message):
    files = {name: text.replace(old, new) for name, text in HETREC_MOVIELENS.items()}
    with pytest.raises(DataError, match=message):
        load("movielens-hetrec", write(tmp_path / "hetrec2011-movielens-2k-v2", files))


def test_delicious_has_one_row_for_a_bookmark_however_many_tags(tmp_path):
    files = {
        "bookmarks.dat": "id\tmd5\ttitle\n1\tab\tA page\n2\tcd\t\n",
        "tags.dat": "id\tvalue\n1\tweb\n2\tart\n",
        "user_contacts.dat": "userID\tcontactID\n8\t9\n8\t10\n",
        "user_taggedbookmarks.dat": "userID\tbookmarkID\ttagID\t"
        + DATE.replace("date_", "")
        + "\n8\t1\t1\t1\t1\t1970\t0\t0\t9\n8\t1\t2\t1\t1\t1970\t0\t0\t4\n"
        + "9\t2\t2\t1\t1\t1970\t0\t1\t0\n",
    }
    data = load("delicious", write(tmp_path / "hetrec2011-delicious-2k", files))
    assert rows(data.interactions) == [[8, 1, 4], [9, 2, 60]]
    assert rows(data.items) == [[1, "A page"], [2, "Bookmark 2"]]
    assert rows(data.users) == [[8, [9, 10]], [9, []]]


@pytest.mark.parametrize(
    ("file", "line", "cause"),
    [
        ("ratings.csv", "2,1,four,1", "rating is 'four', which is not a number"),
        ("ratings.csv", "2,1,45,1", "rating '45' is not between 0.5 and 5"),
        ("ratings.csv", "2,9,4,1", "movieId '9' is not in movies.csv"),
        ("ratings.csv", "2.5,1,4,1", "userId '2.5' is not a whole number"),
        ("ratings.csv", "2,1", "expected 4 fields but found 2"),
        ("movies.csv", "1,Again,War", "movieId '1' is listed twice"),
    ],
)
def test_a_damaged_file_gets_its_line_and_no_fallback(tmp_path, file, line, cause):
    write(tmp_path / "cache" / "ml-latest-small", CSV)
    place = write(tmp_path / "ml-latest-small", CSV | {file: f"{CSV[file]}{line}\n"})
    with pytest.raises(DataError, match=re.escape(f"{file}, line 5: {cause}")):
        load("movielens", place)


def test_missing_and_empty_files(tmp_path):
    place = write(tmp_path / "ml-25m", CSV | {"ratings.csv": "userId,movieId,rating,timestamp\n"})
    with pytest.raises(DataError, match=r"ratings\.csv.* no rows"):
        load("movielens-25m", place)
    (place / "ml-25m" / "tags.csv").unlink()
    with pytest.raises(DataError, match=r"tags\.csv is missing; it is part of ml-25m\.zip"):
        load("movielens-25m", place)


def test_a_set_may_have_no_tags(tmp_path):
    place = write(tmp_path / "ml-25m", CSV | {"tags.csv": "userId,movieId,tag,timestamp\n"})
    assert load("movielens-25m", place).features()[0]["tags"].tolist() == [[]] * 3


def test_search_order(tmp_path, monkeypatch):
    for place in ("named", "variable", "cache"):
        tags = f"userId,movieId,tag,timestamp\n1,1,{place},5\n"
        write(tmp_path / place / "ml-latest-small", CSV | {"tags.csv": tags})

    def found(*arguments):
        return load("movielens", *arguments).tags["tag"][0]

    assert found() == "cache"
    monkeypatch.setenv("BPFIS_DATA", str(tmp_path / "variable"))
    assert found() == found(tmp_path) == "variable"
    assert found(tmp_path / "named") == found(tmp_path / "named" / "ml-latest-small") == "named"


def test_wrong_names(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="no data set is named 'netflix'; choose from movielens"):
        load("netflix")
    with pytest.raises(DataError, match=r"the data directory .*typo does not exist"):
        load("movielens", tmp_path / "typo")
    monkeypatch.setenv("BPFIS_DATA", str(tmp_path / "typo"))
    with pytest.raises(DataError, match=r"BPFIS_DATA .*typo does not exist"):
        load("movielens")


def tagged(applications):
    items = pd.DataFrame({"item": range(12), "title": "", "genres": [["Sci-Fi"]] * 12})
    tags = pd.DataFrame(applications, columns=["user", "item", "tag"])
    return Dataset("toy", "toy", tags[["user", "item"]], items, tags=tags)


def test_support_is_counted_after_held_out_tags_are_dropped():
    data = tagged([(1, i, tag) for i in range(10) for tag in ("Dark" if i else "dark ", "sci-fi")])
    assert data.features()[0]["tags"].tolist() == [["dark"]] * 10 + [[]] * 2
    assert data.features(pd.DataFrame({"user": [2], "item": [0]}))[0]["tags"][0] == ["dark"]
    assert data.features(pd.DataFrame({"user": [1], "item": [0]}))[0]["tags"].tolist() == [[]] * 12
    assert "tags" not in data.items


def test_an_item_keeps_its_eight_most_applied_tags():
    once = [(1, item, tag) for item in range(12) for tag in "jihgfedcba"]
    items, _ = tagged(once + [(2, item, "j") for item in range(12)]).features()
    assert items["tags"].tolist() == [list("jabcdefg")] * 12


@given(st.lists(st.tuples(st.integers(0, 11), st.sampled_from("abc")), min_size=1, max_size=60))
def test_held_out_tags_have_no_effect(secret):
    public = [(1, item, tag) for item in range(9) for tag in "ab"] + [(1, 9, "a")]
    data = tagged(public + [(2, item, tag) for item, tag in secret])
    held_out = data.interactions[data.interactions["user"] == 2]
    assert rows(data.features(held_out)[0]) == rows(tagged(public).features()[0])


def test_real_movielens_matches_its_readme(real_data):
    data = load("movielens", real_data)
    assert data.edition == "ml-latest-small (2018)"
    assert (len(data.interactions), len(data.items), len(data.tags)) == (100836, 9742, 3683)
    assert data.interactions["user"].nunique() == 610
    assert 24 <= data.features()[0]["tags"].explode().nunique() <= 60


def test_real_lastfm_matches_its_readme(real_data):
    data = load("lastfm", real_data)
    assert (len(data.interactions), len(data.items), len(data.tags)) == (92834, 17632, 186479)
    assert (len(data.users), data.users["friends"].map(len).sum()) == (1892, 25434)
    assert "Björk" in set(data.items["title"])
    assert "español" in set(data.tags["tag"])


def test_anime_leaves_out_what_summarises_the_answers(tmp_path, monkeypatch):
    monkeypatch.delenv("BPFIS_DATA", raising=False)
    with pytest.raises(DataError, match="anime is not downloaded for you; put anime_ratings"):
        load("anime", tmp_path)
    (folder := tmp_path / "anime-5k").mkdir()
    (folder / "anime_info.dat").write_text(
        "anime_ids\tname\tgenre\ttype\tepisodes\trating\tmembers\n"
        "2\tFox&#039;s Tale\tDrama, Slice of Life\tTV\t12\t8.1\t900\n1\tKite\t\t\tUnknown\t\t3\n"
    )
    (folder / "anime_ratings.dat").write_text("User_ID\tAnime_ID\tFeedback\n1\t1\t5\n1\t2\t10\n")
    data = load("anime", tmp_path)
    assert list(data.items) == ["item", "title", "genres", "type"]
    assert data.items.iloc[0].tolist() == [2, "Fox's Tale", ["Drama", "Slice of Life"], "TV"]
    assert data.items["genres"][1] == [] and data.implicit().interactions["item"].tolist() == [2]


def test_real_anime(real_data):
    if not (real_data / "anime-5k").is_dir():
        pytest.skip("BPFIS_DATA has no anime-5k")
    data = load("anime", real_data)
    # Its readme counts the header too.
    assert (len(data.interactions), data.interactions["user"].nunique()) == (419_943, 4_714)
    assert data.items["genres"].explode().nunique() == 43
