"""Reads and writes files of records, so that no crash and no other writer can damage one."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from convtune._errors import FormatError, OptionError, like, shown
from convtune._saved.fields import MOST_BYTES
from convtune._saved.format import NewerFormatError, Saved, decode, encode

LOCK_SECONDS = 60.0


def as_path(path: object) -> Path:
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise OptionError(f"Expected the path of a file, but got {shown(path)}.")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def _naming(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise type(error)(f"Cannot {doing} {path}: {error}.".replace("?.", "?")) from None
    except OSError as error:
        kind: type = type(error) if type(error).__module__ == "builtins" else OSError
        failure = like(kind)(f"Cannot {doing} {path}: {error.strerror or error}.")
        failure.errno = error.errno  # type: ignore[attr-defined]
        raise failure from None


def _read(path: Path) -> list[Saved]:
    with path.open("rb") as file:
        return decode(file.read(MOST_BYTES + 1))


def read(path: Path) -> list[Saved]:
    with _naming("load", path):
        return _read(path)


def files_in(path: Path) -> list[Path]:
    """The record files of a folder, or else the path itself."""
    if not os.path.isdir(path):
        return [path]
    with _naming("load", path):
        return sorted(p for p in path.iterdir() if p.suffix == ".json" and p.name[0] != ".")


@contextlib.contextmanager
def _locked(folder: Path, wait_seconds: float) -> Iterator[None]:
    """The kernel frees the lock of a process that dies."""
    import filelock

    lock = filelock.FileLock(folder / ".convtune.lock", mode=0o666)
    try:
        lock.acquire(wait_seconds, poll_interval=0.005)
    except filelock.Timeout:
        raise TimeoutError(f"another process will not let go of {lock.lock_file}") from None
    except NotImplementedError:
        raise OSError("its file system has no locks") from None
    try:
        yield
    finally:
        lock.release()


def _present(path: Path, replace_damaged: bool) -> list[Saved]:
    if path.exists() and not path.is_file():
        raise IsADirectoryError("it is not a regular file")
    try:
        return _read(path) if path.exists() and path.stat().st_size else []
    except FormatError as error:
        if replace_damaged and not isinstance(error, NewerFormatError):
            return []
        raise type(error)(f"{error}. It is left as it was".replace("?.", "?")) from None


def _replace(path: Path, data: bytes) -> None:
    # The lock makes one name a user enough, so a killed writer's leftovers do not pile up.
    temporary = path.with_name(f".convtune-{os.getuid()}.partial")
    temporary.unlink(missing_ok=True)
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        # Some network file systems have no modes.
        with contextlib.suppress(OSError):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def update(
    path: Path,
    change: Callable[[list[Saved]], list[Saved]],
    *,
    replace_damaged: bool = False,
    wait_seconds: float = LOCK_SECONDS,
) -> None:
    """Replace the file's records by `change` of them, in one step, with other writers kept out."""
    with _naming("write", path):
        path = Path(os.path.realpath(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path.parent, wait_seconds):
            data = encode(change(_present(path, replace_damaged)))
            # A file past one of the limits would be refused whole, with all that it held before.
            try:
                decode(data)
            except FormatError as error:
                raise FormatError(f"the result would not load, because {error}") from None
            _replace(path, data)
