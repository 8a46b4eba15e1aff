"""One copy of a remote folder for each node."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from offrl.core.storage.node_cache import shared_copy


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_workers_share_one_download_and_the_last_removes_it():
    downloads, together = [], Barrier(4)

    def download(path):
        downloads.append(path)
        (path / "weights").write_text("whole")

    def work(_):
        with shared_copy("model", download) as path:
            together.wait()
            return path, (path / "weights").read_text()

    with shared_copy("model", download) as held:
        assert set(ThreadPoolExecutor(4).map(work, range(4))) == {(held, "whole")}
        assert held.exists()
    assert len(downloads) == 1
    assert not held.exists()


def test_a_failed_download_is_never_taken_for_the_folder():
    def fail(path):
        (path / "half").touch()
        raise OSError("the store went away")

    with pytest.raises(OSError, match="went away"), shared_copy("model", fail):
        pass
    with shared_copy("model", lambda path: (path / "whole").touch()) as path:
        assert [each.name for each in path.iterdir()] == ["whole"]


def test_what_a_killed_process_left_is_removed_by_the_next(tmp_path):
    with shared_copy("model", lambda path: None) as path:
        left = path.with_name("checkpoint")
    left.mkdir()
    with shared_copy("model", lambda path: None):
        assert not left.exists()
