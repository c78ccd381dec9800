"""The table that `report()` returns."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from convtune import _native, _notes
from convtune._choices import OVER_BUDGET, Choice, describe
from convtune._sizes import seconds_text, size_text

# The names go last, where a long list of them does not push the figures off the screen.
_COLUMNS = (
    *("direction", "input", "weight", "engine", "pieces", "workspace", "budget", "time"),
    *("with a larger budget", "note", "layers"),
)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def table_text(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain text that is never wrapped or cut, so that it can be logged and searched."""
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _gain(choice: Choice) -> str:
    larger = [c for c in choice.candidates if c.rejected == OVER_BUDGET]
    timed = [(c.seconds, c.workspace_bytes) for c in larger if c.seconds]
    if timed and choice.seconds:
        seconds, size = min(timed)
        return (
            f"{choice.seconds / seconds:.2f}x at {size_text(size)}"
            if seconds < choice.seconds
            else ""
        )
    with_cores = [c.workspace_bytes for c in larger if c.tensor_cores]
    if with_cores and not choice.tensor_cores:
        return f"tensor cores at {size_text(min(with_cores))}"
    whole = [
        c.workspace_bytes
        for c in larger
        if c.pieces == 1 and c.engine.split()[0] == choice.engine.split()[0]
    ]
    return f"one piece at {size_text(min(whole))}" if whole and choice.pieces > 1 else ""


def _note(policy: _native.Policy, choice: _native.Choice) -> str:
    notes = [
        "frozen miss" if choice.missed else "",
        "used while memory was short" if policy.detour else "",
        {"heuristic": "untimed", "neighbour": "a neighbour's plan"}.get(choice.origin, ""),
    ]
    return ", ".join(filter(None, notes))


def report() -> str:
    """A table of each layer's plan, followed by what was left to torch and why."""
    rows, left = [], _notes.fallbacks()
    for snapshot in _native.snapshots():
        problem = snapshot.problem
        for policy, native in snapshot.choices:
            choice = describe(snapshot, policy, native)
            if choice is None:
                left.append((str(problem), "no plan works"))
                continue
            rows.append(
                (
                    choice.direction,
                    shape_text(choice.input_shape),
                    shape_text(choice.weight_shape),
                    choice.engine + (" (tensor cores)" if choice.tensor_cores else ""),
                    str(choice.pieces),
                    size_text(choice.workspace_bytes),
                    size_text(native.budget_bytes),
                    seconds_text(choice.seconds),
                    _gain(choice),
                    _note(policy, native),
                    ", ".join(_notes.names_of(problem)),
                )
            )
    parts = [table_text(_COLUMNS, rows) if rows else "No convolution has run through convtune."]
    if left:
        parts.append("Left to torch, outside the budget:\n" + table_text(("what", "why"), left))
    return "\n\n".join(parts)
