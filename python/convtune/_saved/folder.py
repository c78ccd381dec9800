"""The `cache_dir` option: a file for each problem. Trouble here costs a warning, never the job."""

import functools
import warnings
from pathlib import Path

from convtune import _native
from convtune._errors import Error, FormatError
from convtune._saved import files
from convtune._saved.format import NewerFormatError, Saved, combined, digest


def recall(folder: str, environment: str, problem: _native.Problem) -> _native.Record | None:
    name = digest(environment, problem)
    try:
        records = files.read(Path(folder, f"{name}.json"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Error as error:
        warnings.warn(f"{error} The problem is searched again.", RuntimeWarning, stacklevel=2)
        return None
    return next((saved.record for saved in records if digest(*saved[:2]) == name), None)


def _read_unless_damaged(path: Path) -> list[Saved]:
    try:
        return files.read(path)
    except NewerFormatError:
        raise
    except FormatError:
        return []


@functools.lru_cache(maxsize=64)
def _warn_once(folder: str, cause: str) -> None:
    message = f"Results are not being kept in cache_dir {folder}: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def keep(folder: str, saved: Saved) -> None:
    path = Path(folder, f"{digest(*saved[:2])}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.update(path, lambda present: combined([*present, saved]), _read_unless_damaged)
    except (Error, OSError) as error:
        _warn_once(folder, str(error).replace(path.name, "*.json"))
