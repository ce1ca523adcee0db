"""The reader and the writer of versioned files. Each kind's own tests have its damaged files."""

import os

import pytest

from pantile.runtime.versioned import FileError, Format, replace

NESTED = Format("trace", 2, ("events",), under="about")


def test_older_formats_open_and_newer_ones_are_refused(tmp_path):
    path = tmp_path / "trace.json"
    NESTED.write(path, older := {"about": {"format": 1}, "events": [], "mine": None})
    assert NESTED.read(path) == older
    for document, words in (
        ({"about": {"format": 3}}, "has format 3"),
        ({"format": 1, "events": []}, "holds no trace"),
    ):
        NESTED.write(path, document)
        with pytest.raises(FileError, match=f"trace.json {words}"):
            NESTED.read(path)


def test_a_failure_names_the_file_and_leaves_no_draft(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"absent/a\.json"):
        replace(tmp_path / "absent" / "a.json", b"")
    replace(tmp_path / "a.json", b"old")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match=r"/a\.json"):
        replace(tmp_path / "a.json", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace(pipe, b"text")
        assert (reader.read(), pipe.is_fifo()) == (b"text", True)
