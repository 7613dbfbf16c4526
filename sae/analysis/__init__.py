"""Interpretation of a trained SAE: max-activating examples, steering and ablation, and downstream loss."""
