"""Reads and writes files of records, so that no crash and no other writer can damage one."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from convtune._errors import FormatError, OptionError, like
from convtune._saved.fields import MOST_BYTES
from convtune._saved.format import Saved, decode, encode

_LOCK_SECONDS = 60


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"Expected the path of a file, but got {path!r}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def _naming(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise type(error)(f"Cannot {doing} {path}: {error}.".replace("?.", "?")) from None
    except OSError as error:
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        failure = like(kind)(f"Cannot {doing} {path}: {error.strerror or error}.")
        failure.errno = error.errno  # type: ignore[attr-defined]
        raise failure from None


def read(path: Path) -> list[Saved]:
    with _naming("load", path), path.open("rb") as file:
        return decode(file.read(MOST_BYTES + 1))


def files_in(path: Path) -> list[Path]:
    """The record files of a folder, or else the path itself."""
    return sorted(path.glob("*.json")) if path.is_dir() else [path]


def update(
    path: Path,
    change: Callable[[list[Saved]], list[Saved]],
    read_present: Callable[[Path], list[Saved]] = read,
) -> None:
    """Replace the file's records by `change` of them, in one step, with other writers kept out."""
    import filelock

    path = Path(os.path.realpath(path))
    # The lock makes one name enough, so a killed writer's leftovers do not pile up.
    temporary = path.with_name(".convtune.partial")
    with (
        _naming("write", path),
        filelock.FileLock(path.with_name(".convtune.lock"), _LOCK_SECONDS, mode=0o666),
    ):
        exists = path.exists()
        if exists and not path.is_file():
            raise IsADirectoryError("it is not a regular file")
        data = encode(change(read_present(path) if exists and path.stat().st_size else []))
        if len(data) > MOST_BYTES:
            raise FormatError(f"it would pass the limit of {MOST_BYTES >> 20} MiB. Prune it first")
        try:
            temporary.unlink(missing_ok=True)
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if exists:
                shutil.copymode(path, temporary)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
