"""Run one trial of a wandb sweep. The wandb agent starts this script; see configs/wandb-sweep.yaml."""

import argparse

import wandb

import sae


def main() -> None:
    # The agent may also pass the trial's settings as flags. They are ignored, because `trial.config` has them.
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.parse_known_args()

    with wandb.init() as trial:
        sae.train(**trial.config.as_dict(), out=f"runs/sweep-{trial.id}", wandb=trial)


if __name__ == "__main__":
    main()
