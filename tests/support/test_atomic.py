import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hdfa_plugins import HDFA
from hdfa_plugins._support.atomic import atomic_path

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and pipes")


def write(path):
    with atomic_path(path) as scratch:
        scratch.write_text("new")


def test_a_file_keeps_its_mode_and_a_link_is_followed(tmp_path):
    file, link, model = tmp_path / "file", tmp_path / "link", HDFA().fit([[0], [1]], [0, 1])
    model.save(file)
    (tmp_path / "plain").touch()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode
    file.chmod(0o600)
    link.symlink_to(file)
    write(link)
    assert link.is_symlink() and file.read_text() == "new"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pipe.read_text)
        write(pipe)
        assert reading.result(10) == "new"
    assert pipe.is_fifo()


def test_a_killed_writer_leaves_the_file_whole(tmp_path):
    code = (
        "import os, sys; from hdfa_plugins._support.atomic import atomic_path\n"
        "with atomic_path(sys.argv[1]) as scratch: scratch.write_text('half'); os._exit(0)"
    )
    write(tmp_path / "file")
    subprocess.run([sys.executable, "-c", code, tmp_path / "file"], check=True)
    assert (tmp_path / "file").read_text() == "new"
