"""Holds a GPU's results against the targets that convtune sets itself for an H100.

It reads what `convtune bench MODEL --caps 32MiB,max --conv-time --json FILE` wrote.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from convtune._cli import running
from convtune._errors import OptionError
from convtune._report import table_text

CAPPED, UNSPLIT, UNCAPPED = "convtune 32 MiB", "convtune 32 MiB, unsplit", "convtune max"


class Target(NamedTuple):
    figure: str
    row: str
    over: str
    bound: float
    at_most: bool


TARGETS = (
    Target("convolution", CAPPED, "torch benchmark", 1.25, True),
    Target("convolution", UNSPLIT, CAPPED, 1.4, False),
    Target("step", UNSPLIT, CAPPED, 1.4, False),
    Target("step", UNCAPPED, "torch", 1, True),
    Target("step", UNCAPPED, "torch benchmark", 1, True),
)


def judge(target: Target, rows: list[dict[str, Any]]) -> list[str]:
    key = "median_seconds" if target.figure == "step" else "convolution_seconds"
    seconds = {row["label"]: row.get(key) for row in rows}
    cells = [
        f"{target.figure} time of ({target.row}) / ({target.over})",
        f"{'at most' if target.at_most else 'at least'} {target.bound:g}",
    ]
    if not (seconds.get(target.row) and seconds.get(target.over)):
        return [*cells, "-", "not measured"]
    ratio = seconds[target.row] / seconds[target.over]
    met = ratio <= target.bound if target.at_most else ratio >= target.bound
    return [*cells, f"{ratio:.3f}", "met" if met else "MISSED"]


def main(args: argparse.Namespace) -> None:
    try:
        results = json.loads(args.results.read_text())
        machine, model, rows = results["machine"], results["workload"]["model"], results["rows"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OptionError(f"{args.results} is not from `convtune bench --json`: {error}") from None
    if machine["device"] != "cuda":
        raise OptionError(f"{args.results} was measured on a CPU, and the targets are for a GPU.")
    print(f"{model} on {machine['name']}")
    print(table_text(("ratio", "target", "measured", ""), (judge(t, rows) for t in TARGETS)))


def parser() -> running.Parser:
    parser = running.Parser(description=__doc__)
    parser.add_argument("results", type=Path)
    return parser


if __name__ == "__main__":
    sys.exit(running.run(parser(), main))
