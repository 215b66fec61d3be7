"""Writing a file so that it is either whole or not there."""

import contextlib
import functools
import os
import platform
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from mfgnn.errors import InputError
from mfgnn.storage.lock import LOCK_SUFFIX, exclusive

_HOST = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_PARTIAL = re.compile(r"\.partial-(?:(?P<host>[0-9a-f]{8})-)?[0-9a-f]{32}(\..*)?")
_ABANDONED_AFTER_SECONDS = 24 * 3600


def check_target(path: str | os.PathLike, *, overwrite: bool) -> Path:
    """``path`` in full, if a file may be written there. Call it before a long computation."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or ask to overwrite it.")
    nearest = next(parent for parent in target.parents if parent.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot write {path}: {nearest} is a file, not a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is read-only. Choose another folder.")
    return target


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which takes the place of ``path`` when the block ends.

    After an error, a full disk or a kill, ``path`` is as it was. The temporary file lies beside
    it, is hidden, and has the same suffix. Missing folders are made, and the temporary files of
    killed processes are removed.
    """
    target = check_target(path, overwrite=overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    temporary = target.with_name(f".partial-{_HOST}-{uuid.uuid4().hex}{target.suffix}")
    try:
        with exclusive(temporary):
            try:
                temporary.touch()
                yield temporary
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
                check_target(path, overwrite=overwrite)
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)
    except OSError as error:
        # A failed write names no file, or only the temporary one.
        if error.errno and (error.filename is None or temporary.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def write_bytes(path: str | os.PathLike, content: bytes, *, overwrite: bool = False) -> None:
    """Write ``content`` atomically."""
    with atomic_write(path, overwrite=overwrite) as temporary:
        temporary.write_bytes(content)


def write_text(path: str | os.PathLike, text: str, *, overwrite: bool = False) -> None:
    """Write ``text`` atomically, as UTF-8."""
    write_bytes(path, encode(text), overwrite=overwrite)


def encode(text: str) -> bytes:
    """``text`` as UTF-8. The undecodable bytes of a file name in it become escapes."""
    return text.encode("utf-8", "backslashreplace")


@functools.cache  # Once for each folder, because a sweep writes thousands of files into one.
def _remove_abandoned(folder: Path) -> None:
    """Remove the temporary files whose writer is gone: it holds their lock while it lives."""
    for path in folder.glob(".partial-*"):
        if not (match := _PARTIAL.fullmatch(path.name)):
            continue
        with contextlib.suppress(InputError, OSError):
            # Some cluster file systems do not show a lock to other hosts, so there age decides.
            is_old = time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS
            if is_old or (match["host"] == _HOST and not path.name.endswith(LOCK_SUFFIX)):
                with exclusive(str(path).removesuffix(LOCK_SUFFIX)) as held:
                    if held or is_old:
                        path.unlink()
