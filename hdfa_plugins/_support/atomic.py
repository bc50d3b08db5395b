"""Writing a file so that it is either whole or untouched."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path of the same name, which replaces `path` if the block ends cleanly.

    A file keeps its permissions, a link is followed, and a pipe or a device is written into. A
    writer that is killed leaves a folder `.hdfa-…` behind, which can be deleted.
    """
    given = Path(path)
    if given.is_dir():
        raise IsADirectoryError(f"{given} is a folder. Name a file.")
    special, target = given.exists() and not given.is_file(), given.resolve()
    if not special:
        target.parent.mkdir(parents=True, exist_ok=True)
    # A pipe's folder may be closed to us. Beside a file, the move is atomic.
    with tempfile.TemporaryDirectory(
        dir=None if special else target.parent, prefix=".hdfa-"
    ) as folder:
        scratch = Path(folder) / given.name
        scratch.touch()
        # Some writers make their file private, whatever the umask says.
        mode = (target if target.is_file() else scratch).stat().st_mode
        yield scratch
        if special:
            with scratch.open("rb") as source, given.open("wb") as sink:
                shutil.copyfileobj(source, sink)
        else:
            scratch.chmod(mode)
            scratch.replace(target)


def one_writer(path: Path) -> FileLock:
    """Processes take turns in this block, so that one's edit of `path` cannot undo another's."""
    # A lock file must outlast its holder, so it is kept out of the user's folder.
    name = hashlib.sha256(os.fsencode(path.resolve()) + os.fsencode(Path.home())).hexdigest()
    return FileLock(Path(tempfile.gettempdir(), f"hdfa-{name[:16]}.lock"))
