"""An advisory lock on a file or a folder, which the operating system releases after a kill."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mfgnn.errors import InputError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

LOCK_SUFFIX = ".mfgnn-lock"


@contextlib.contextmanager
def exclusive(path: str | os.PathLike, *, is_folder: bool = False) -> Iterator[bool]:
    """Keep every other holder, in this process or another, out of ``path`` during the block.

    The lock is on an empty file beside ``path``, or inside it for a folder, so ``path`` need not
    exist and may be replaced. A folder and a file in it have separate locks. Missing folders are
    made, and removed again if they stay empty.

    Yields:
        Whether the lock is held. On a file system without locks the block runs unprotected.

    Raises:
        InputError: If the lock has another holder.
    """
    target = Path(path).expanduser().resolve()
    marker = target / LOCK_SUFFIX if is_folder else Path(f"{target}{LOCK_SUFFIX}")
    new_folders = [folder for folder in marker.parents if not folder.exists()]
    try:
        descriptor, held = _acquire(marker)
    except BlockingIOError:
        raise InputError(
            f"{path} is in use by another run. Wait until that has ended, or choose another "
            f"{'folder' if is_folder else 'file'}."
        ) from None
    try:
        yield held
    finally:
        _release(marker, descriptor)
        with contextlib.suppress(OSError):
            for folder in new_folders:
                folder.rmdir()


def _acquire(marker: Path) -> tuple[int, bool]:
    """The open lock file, and whether the file system has locked it."""
    while True:
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(marker, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if marker.parent.exists():
                raise
            continue  # The last holder has just removed the empty folder.
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return descriptor, False
            os.close(descriptor)
            raise BlockingIOError from None
        # The last holder may have removed the file since it was opened here.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), marker.stat()):
                return descriptor, True
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(marker: Path, descriptor: int) -> None:
    # Removed while still locked, or it could be the next holder's. Windows removes no open file.
    if sys.platform == "win32":
        os.close(descriptor)
    with contextlib.suppress(OSError):
        marker.unlink()
    if sys.platform != "win32":
        os.close(descriptor)
