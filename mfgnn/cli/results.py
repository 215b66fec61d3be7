"""The folder of a command's results. It is finished exactly when it holds ``summary.json``.

The summary lists the SHA-256 of the other files. It is written first under a hidden name, and
renamed last. After a kill, the hidden summary identifies the files that may be replaced.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mfgnn.errors import InputError
from mfgnn.storage.atomic import check_target, encode, file_lock, written_together
from mfgnn.storage.settings import summary_json

SUMMARY, PENDING_SUMMARY = "summary.json", ".pending-summary.json"


@contextlib.contextmanager
def reserve(folder: Path, names: Iterable[str], *, overwrite: bool) -> Iterator[None]:
    """Locks the folder, and refuses before any work is done to replace these files in it."""
    check_target(folder / SUMMARY, overwrite=True)
    with file_lock(folder, is_folder=True):
        _check_replaceable(folder, names, overwrite)
        yield


def save(
    folder: Path, files: Mapping[str, bytes], summary: Mapping[str, Any], *, overwrite: bool
) -> None:
    """Writes the files and the summary into a reserved folder. A failed write changes nothing."""
    _check_replaceable(folder, files, overwrite)
    digests = {name: _digest(content) for name, content in files.items()}
    contents = {PENDING_SUMMARY: encode(summary_json({**summary, "files": digests})), **files}
    summary_path = (folder / SUMMARY).resolve()
    with written_together({folder / name: contents[name] for name in contents}, overwrite=True):
        # A summary is never left with the figure of another run.
        summary_path.unlink(missing_ok=True)
        if not overwrite:
            # What an unfinished command left is known only to the pending summary that now goes.
            for name in files:
                (folder / name).resolve().unlink(missing_ok=True)
    shutil.move(folder / PENDING_SUMMARY, summary_path)


def _check_replaceable(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    for name in (SUMMARY, *names):
        path = folder / name
        if path.is_file() and not overwrite and not _is_unfinished(path):
            raise InputError(f"{path} already exists. Choose another --out, or add --overwrite.")
        check_target(path, overwrite=True)


def _is_unfinished(path: Path) -> bool:
    """Whether a command wrote this very content, and was killed before it finished."""
    try:
        recorded = json.loads(path.with_name(PENDING_SUMMARY).read_bytes())["files"][path.name]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
    return recorded == _digest(path.read_bytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
