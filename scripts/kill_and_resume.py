"""Kill a run at random times, resume it each time, and compare its result with that of an uninterrupted run.

    python scripts/kill_and_resume.py DIRECTORY [--kills 50] [--samples N] [flags for sae train]

Each attempt ends by SIGKILL: half at a random time in training, and half as soon as a checkpoint is being written.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

WORLD_CONFIG = "features = 512\nwidth = 96\nroots = 8\ndepth = 2\nrows = 200000\n"
CHECKPOINTS_PER_ATTEMPT = 5
SPARE_ATTEMPTS = 4
"""The attempts' worth of training that is left after the last kill, as a margin for variations in speed."""
POLL_INTERVAL_SECONDS = 0.0005


def read_log(run_directory: Path) -> list[dict]:
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_log_without_timings(run_directory: Path) -> list[dict]:
    return [record | {"samples_per_second": 0} for record in read_log(run_directory)]


def measure_run(run_directory: Path) -> tuple[int, float]:
    """Return a finished run's step count and its median seconds per step, which excludes kernel compilation."""
    records = [record for record in read_log(run_directory) if record["event"] == "train"]
    step_durations = [
        (get_elapsed_seconds(later) - get_elapsed_seconds(earlier)) / (later["step"] - earlier["step"])
        for earlier, later in itertools.pairwise(records)
    ]
    return records[-1]["step"], statistics.median(step_durations)


def get_elapsed_seconds(record: dict) -> float:
    return record["samples"] / record["samples_per_second"]


def get_latest_checkpoint_step(run_directory: Path) -> int:
    complete_checkpoints = [path for path in run_directory.glob("checkpoints/step-*") if not path.suffix]
    return max((int(path.name.removeprefix("step-")) for path in complete_checkpoints), default=0)


def has_partial_checkpoint(run_directory: Path) -> bool:
    return any(run_directory.glob("checkpoints/*.partial"))


def start_and_kill(command: list, run_directory: Path, delay_seconds: float, wait_for_save: bool) -> str:
    """Run `command`, and kill it `delay_seconds` into training or, with `wait_for_save`, in the next save after that.

    Returns:
        The checkpoint from which the attempt resumed, or "" if it started from step 0.
    """
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        start_message = process.stderr.readline()
        time.sleep(delay_seconds)
        while wait_for_save and not has_partial_checkpoint(run_directory) and process.poll() is None:
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.poll() is not None:
            sys.exit(f"The run ended before it was killed. Raise --samples.\n{start_message}{process.stderr.read()}")
        process.kill()
    return start_message.partition("Resuming from")[2]


def check_runs_identical(expected_directory: Path, actual_directory: Path) -> None:
    for file_name in ("sae.safetensors", "details.json"):
        if (expected_directory / file_name).read_bytes() != (actual_directory / file_name).read_bytes():
            sys.exit(f"{file_name} differs between {expected_directory} and {actual_directory}.")
    if read_log_without_timings(expected_directory) != read_log_without_timings(actual_directory):
        sys.exit(f"metrics.jsonl differs between {expected_directory} and {actual_directory}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="The output directory for both runs.")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--samples", default="2000000")
    args, train_flags = parser.parse_known_args()

    args.directory.mkdir(parents=True, exist_ok=True)
    world_path = args.directory / "world.toml"
    world_path.write_text(WORLD_CONFIG)
    train_command = [sys.executable, "-m", "sae", "train", "--data", world_path, "--samples", args.samples]
    train_command += ["--l0", "6", *train_flags]

    uninterrupted_directory = args.directory / "uninterrupted"
    subprocess.run([*train_command, "--out", uninterrupted_directory], check=True, capture_output=True)
    step_count, seconds_per_step = measure_run(uninterrupted_directory)
    mean_attempt_seconds = step_count * seconds_per_step / args.kills

    resumed_directory = args.directory / "resumed"
    resume_command = [*train_command, "--out", resumed_directory, "--resume"]
    resume_command += ["--checkpoint-every", str(mean_attempt_seconds / CHECKPOINTS_PER_ATTEMPT)]
    rng = random.Random(0)
    interrupted_save_count = 0
    starting_checkpoints = set()
    for kill_index in range(args.kills):
        # Divide the remaining time among the remaining attempts, so that the run outlasts the last kill.
        remaining_seconds = (step_count - get_latest_checkpoint_step(resumed_directory)) * seconds_per_step
        remaining_attempts = args.kills - kill_index + SPARE_ATTEMPTS
        delay_seconds = rng.uniform(0, 2 * remaining_seconds / remaining_attempts)
        checkpoint = start_and_kill(resume_command, resumed_directory, delay_seconds, wait_for_save=kill_index % 2 == 1)
        starting_checkpoints.add(checkpoint)
        if has_partial_checkpoint(resumed_directory):
            interrupted_save_count += 1
    subprocess.run(resume_command, check=True, capture_output=True)

    check_runs_identical(uninterrupted_directory, resumed_directory)
    print(
        f"{args.kills} kills, {interrupted_save_count} during a save, from {len(starting_checkpoints)} starting steps: "
        "the SAE and log are identical."
    )


if __name__ == "__main__":
    main()
