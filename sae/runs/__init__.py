"""Orchestration of training and capture: run directories, checkpoints, logs and results.

`runner.py` lists the phases of a run in order, and `training_loop.py` holds the loop.
"""
