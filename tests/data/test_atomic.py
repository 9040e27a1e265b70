import os
import stat
import subprocess
import sys
from contextlib import nullcontext

import pytest

from bpfis.data.atomic import replacing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="permissions and links are POSIX's")


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_a_file_keeps_its_permissions_and_is_private_meanwhile(tmp_path, mode):
    path = tmp_path / "model"
    path.write_text("old")
    path.chmod(mode)
    with replacing(path) as scratch:
        scratch.write_text("new")
        assert not scratch.stat().st_mode & 0o077
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "plain").write_text("")
    with replacing(tmp_path / "new") as scratch:
        scratch.write_text("")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_is_written_through(tmp_path, dangling):
    real, link = tmp_path / "v1", tmp_path / "latest"
    if not dangling:
        real.write_text("old")
    link.symlink_to("v1")
    with replacing(link) as scratch:
        scratch.write_text("new")
    assert link.is_symlink() and real.read_text() == "new"


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with replacing(pipe) as scratch:
        scratch.write_text("new")
    assert os.read(reader, 9) == b"new" and pipe.is_fifo()
    os.close(reader)


def test_what_a_killed_writer_left_goes_but_a_live_one_s_stays(tmp_path):
    code = "import os, sys; from bpfis.data.atomic import replacing\n"
    code += "with replacing(sys.argv[1]) as scratch: scratch.touch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, path := tmp_path / "m[1]"], check=True)
    assert len(list(tmp_path.glob("*.part"))) == 1
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "first"


@pytest.mark.parametrize("refusals", [3, 1000])
def test_a_file_that_a_reader_holds_is_waited_for_and_never_lost(tmp_path, monkeypatch, refusals):
    held, replace = iter(range(refusals)), os.replace

    def on_windows(source, target):
        if next(held, None) is not None:
            raise PermissionError(13, "Access is denied", str(source))
        replace(source, target)

    monkeypatch.setattr("os.replace", on_windows)
    monkeypatch.setattr("bpfis.data.atomic.PATIENCE", 0)
    outcome = (
        nullcontext() if refusals == 3 else pytest.raises(OSError, match=r"is kept as .*model")
    )
    with outcome, replacing(tmp_path / "model") as scratch:
        scratch.write_text("new")
    (left,) = tmp_path.iterdir()
    assert left.read_text() == "new" and (left.name == "model") == (refusals == 3)
