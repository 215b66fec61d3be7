"""The folder of results, stopped at every point of saving."""

import errno
import itertools
import json
import os

import pytest

from mfgnn.cli import results
from mfgnn.errors import InputError


def command(folder, text, *, overwrite=False):
    files = dict.fromkeys(["gap.csv", "gap.png"], text.encode())
    with results.reserve(folder, files, overwrite=overwrite):
        results.save(folder, files, {"text": text}, overwrite=overwrite)


def stopped(monkeypatch, changes, *arguments, **options):
    """Whether the command was stopped, after it had renamed this many files."""
    left = itertools.count(changes, -1)

    def counted(function):
        def rename(*paths):
            if next(left) <= 0:
                raise KeyboardInterrupt
            function(*paths)

        return rename

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            command(*arguments, **options)
        except KeyboardInterrupt:
            return True
    return False


def contents(folder):
    found = {path.name: path.read_text() for path in folder.iterdir()}
    return found | {"summary.json": json.loads(found["summary.json"])["text"]}


@pytest.mark.parametrize(("first", "second"), [*itertools.product(range(4), repeat=2)])
def test_the_same_command_finishes_after_any_two_stops(tmp_path, monkeypatch, first, second):
    assert stopped(monkeypatch, first, tmp_path, "first")
    assert stopped(monkeypatch, second, tmp_path, "second")
    command(tmp_path, "third")
    with pytest.raises(InputError, match=r"summary\.json already exists"):
        command(tmp_path, "fourth")
    assert contents(tmp_path) == dict.fromkeys(["gap.csv", "gap.png", "summary.json"], "third")


def test_an_old_summary_never_stands_beside_a_new_file(tmp_path, monkeypatch):
    command(tmp_path, "old")
    assert stopped(monkeypatch, 2, tmp_path, "new", overwrite=True)
    assert (tmp_path / "gap.csv").read_text() == "new" and not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("changes", range(4))
def test_every_file_is_there_and_whole_wherever_overwriting_stops(tmp_path, monkeypatch, changes):
    command(tmp_path, "old")
    assert stopped(monkeypatch, changes, tmp_path, "new", overwrite=True)
    assert {(tmp_path / name).read_text() for name in ("gap.csv", "gap.png")} <= {"old", "new"}


@pytest.mark.parametrize("room", range(3))
def test_a_full_disk_leaves_the_old_results_as_they_were(tmp_path, monkeypatch, room):
    command(tmp_path, "old")
    before, written = contents(tmp_path), set()

    def fsync(descriptor):
        written.add(os.fstat(descriptor).st_ino)
        if len(written) > room:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        command(tmp_path, "new", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("after_a_stop", [False, True])
def test_a_file_of_the_user_is_not_replaced(tmp_path, monkeypatch, after_a_stop):
    if after_a_stop:
        assert stopped(monkeypatch, 3, tmp_path, "unfinished")
    (tmp_path / "gap.png").write_text("mine")
    with pytest.raises(InputError, match=r"gap\.png already exists"):
        command(tmp_path, "new")
    assert (tmp_path / "gap.png").read_text() == "mine"


def test_nor_is_one_that_appears_during_the_work(tmp_path):
    with results.reserve(tmp_path, ["gap.png"], overwrite=False):
        (tmp_path / "gap.png").write_text("mine")
        with pytest.raises(InputError, match="already exists"):
            results.save(tmp_path, {"gap.png": b"new"}, {}, overwrite=False)
    assert (tmp_path / "gap.png").read_text() == "mine"


def test_a_file_name_that_is_not_utf8_can_be_recorded(tmp_path):
    results.save(tmp_path, {}, {"data": "caf\udce9"}, overwrite=False)
    assert json.loads((tmp_path / "summary.json").read_bytes())["data"] == "caf\udce9"
