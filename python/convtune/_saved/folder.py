"""The `cache_dir` option: a file for each problem. Trouble here costs a warning, never the job."""

import functools
import warnings
from pathlib import Path

from convtune import _native
from convtune._errors import Error
from convtune._saved import files
from convtune._saved.format import Saved, combined, digest

# Folders whose lock never came free. One wait for a stopped process is enough.
_stuck: set[str] = set()


def recall(folder: str, environment: str, problem: _native.Problem) -> Saved | None:
    name = digest(environment, problem)
    try:
        records = files.read(Path(folder, f"{name}.json"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Error as error:
        warnings.warn(f"{error} The file is ignored.", RuntimeWarning, stacklevel=2)
        return None
    return next((saved for saved in records if digest(*saved[:2]) == name), None)


@functools.lru_cache(maxsize=64)
def _warn_once(folder: str, cause: str) -> None:
    message = f"Results are not being kept in cache_dir {folder}: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def keep(folder: str, saved: Saved) -> None:
    path = Path(folder, f"{digest(*saved[:2])}.json")
    try:
        files.update(
            path,
            lambda present: combined([*present, saved]),
            replace_damaged=True,
            wait_seconds=0 if folder in _stuck else files.LOCK_SECONDS,
        )
        _stuck.discard(folder)
    except Error as error:
        if isinstance(error, TimeoutError):
            _stuck.add(folder)
        _warn_once(folder, str(error).replace(path.name, "*.json"))
