"""Writing a file so that it is either whole or not there."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from mfgnn.errors import InputError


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
    it, is hidden, and has the same suffix. Missing folders are made.
    """
    target = check_target(path, overwrite=overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        check_target(path, overwrite=overwrite)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | os.PathLike, text: str, *, overwrite: bool = False) -> None:
    """Write ``text`` atomically, as UTF-8."""
    with atomic_write(path, overwrite=overwrite) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")
