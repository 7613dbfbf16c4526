"""Time every command and its function beside the fastest peer, on many inputs. Needs `pip install '.[peers]'`.

    python scripts/wide_benchmark.py run RESULTS.jsonl [--suite smoke|default|full] [--jobs JOB...]
    python scripts/wide_benchmark.py tables RESULTS.jsonl    # the Markdown tables, and the five worst rows
    python scripts/wide_benchmark.py growth                  # how the cost grows when one size is multiplied by ten

`run` appends each row to RESULTS.jsonl as it finishes, and skips the rows that are already there. Small inputs run
first, because `sae` is most likely to be slower on them. A speed-up above 1 means that `sae` is faster.
"""

import argparse
import gc
import importlib
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

from wide import cases, inputs, tables
from wide.comparison import PEERS
from wide.results import append_result, read_results

import sae


def warm_up() -> None:
    """Import the peers and load the kernels of `sae`, so that no measurement of a function includes that time."""
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # sparsify reads this on import
    warnings.simplefilter("ignore")
    for peer in PEERS:
        for module_name in peer.module_names:
            importlib.import_module(module_name)
    activations = inputs.generate_activations(cases.TINY, 3000)
    for arch in cases.ARCHITECTURES:
        sae.train(activations, inputs.create_scratch_path(), arch=arch, latents=1024, samples=2048, quiet=True)
    gc.freeze()  # Every measurement starts with a collection, which would otherwise traverse all imported modules.


def run_cases(args: argparse.Namespace) -> None:
    """Measure the rows that `args.results` lacks. A row that fails does not stop the others."""
    finished_names = read_results(args.results).keys()
    selected_cases = [case for case in cases.list_cases(args.suite) if not args.jobs or case.job in args.jobs]
    pending_cases = [case for case in selected_cases if case.name not in finished_names]
    if pending_cases:
        warm_up()
    failed_names = []
    for case in sorted(pending_cases, key=lambda case: case.is_large):
        start_time = time.perf_counter()
        try:
            result = case.measure()
        except Exception:
            traceback.print_exc()
            failed_names.append(case.name)
        else:
            append_result(args.results, case.name, result, time.perf_counter() - start_time)
            print(tables.format_row(tables.format_cells(case.name, result)), flush=True)
        inputs.clear_scratch_directory()
    print()
    print_tables(args)
    if failed_names:
        sys.exit(f"These rows failed: {'; '.join(failed_names)}")


def print_tables(args: argparse.Namespace) -> None:
    results = read_results(args.results)
    ordered_names = [case.name for case in cases.list_cases("full") if case.name in results]
    print(tables.format_report(dict.fromkeys(ordered_names) | results))


def print_growth_table(_: argparse.Namespace) -> None:
    warm_up()
    print("| Ten times the | Time | Added MiB |")
    print("|---|---|---|")
    for label, measure_small, measure_large in cases.iterate_growth_cases():
        small_cost = measure_small()
        large_cost = measure_large()
        time_ratio = large_cost.seconds / small_cost.seconds
        print(f"| {label} | {time_ratio:.1f}x | {small_cost.mib:,.0f} to {large_cost.mib:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    run_parser = subparsers.add_parser("run")
    run_parser.set_defaults(handler=run_cases)
    run_parser.add_argument("results", type=Path)
    run_parser.add_argument("--suite", choices=cases.SUITES, default="default")
    run_parser.add_argument("--jobs", nargs="+", choices=[case.job for case in cases.list_cases("smoke")])
    tables_parser = subparsers.add_parser("tables")
    tables_parser.set_defaults(handler=print_tables)
    tables_parser.add_argument("results", type=Path)
    subparsers.add_parser("growth").set_defaults(handler=print_growth_table)
    args = parser.parse_args()
    args.handler(args)


if __name__ == "__main__":
    main()
