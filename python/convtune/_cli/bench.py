"""Time a model at each workspace cap, beside torch."""

import argparse
import dataclasses

from convtune._bench.rows import KINDS, rows_for
from convtune._cli import arguments, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_input(parser, batch=8)
    arguments.add_caps(parser, "32MiB,max")
    parser.add_argument(
        "--rows",
        type=arguments.listed(arguments.word(KINDS)),
        default=KINDS,
        help=f"kinds of row, from {','.join(KINDS)} (all; torch is always run)",
    )
    parser.add_argument("--steps", type=arguments.count, help="timed steps (5; 20 on a GPU)")
    parser.add_argument(
        "--conv-time", action="store_true", help="also time the convolutions within a step"
    )
    arguments.add_device(parser)
    arguments.add_json(parser)
    arguments.add_plot(parser, "workspace_caps.png")


def run(args: argparse.Namespace) -> int:
    workload = arguments.workload(args)
    from convtune import _settings
    from convtune._bench import child, measure, summary
    from convtune._bench.runner import Runner

    arguments.forget_ambient_cap()
    # Refuses a bad CONVTUNE_ variable now, and not after torch's rows have run.
    _settings.configure()
    device = measure.choose_device(args.device)
    rows = rows_for(args.caps, args.rows, device)
    steps = args.steps or (20 if device == "cuda" else 5)
    with output.progress(len(rows) * (steps + 2)) as announce:
        results = Runner(workload, device, steps, args.conv_time, announce).run(rows)

    entries, machine = summary.entries(results), measure.machine(device)
    shape = next((row["input_shape"] for row in entries if "input_shape" in row), None)
    title = f"{workload.title(shape) if shape else workload.model}\n{machine['name']}"
    best = summary.recommend(entries)
    data = {
        "workload": dataclasses.asdict(workload) | {"shape": shape},
        "machine": machine,
        "rows": entries,
        "recommended": best and best["label"],
    }
    output.show(f"{title}\n\n{summary.text(entries)}", data, args.json)
    if args.plot:
        summary.plot(entries, title, args.plot)
    statuses = {result.status for result in results}
    if child.INTERRUPTED in statuses:
        raise KeyboardInterrupt
    return int("ok" not in statuses or bool(statuses & {child.WRONG, child.FAILED}))
