"""Training of one SAE. The loop that drives a `Trainer` is in `sae/runs/training_loop.py`.

Start with `trainer.py`, then read `step.py` (forward and backward pass), `optimizer.py` and `resampling.py`.

All modules work on normalized activations: each site is centred and scaled to a mean squared norm equal to its
width. Shapes in docstrings use `batch` (samples), `latents`, `d_in` and `d_out` (`SAE.width` and `SAE.out_width`),
`columns` (the input sites followed by any target sites), and `nnz` (the number of pre-activations selected in a batch).

Four settings have names of this package: `recycle` (`recycling.py`), `untangle` (`absorption_penalty.py`), `unmerge`
(`unmerging.py`) and `unshrink` (`shrinkage_correction.py`). The keys of each `state_dict`, such as "upkeep.due", are
the checkpoint format, and so keep older names. docs/formats.md lists them.
"""
