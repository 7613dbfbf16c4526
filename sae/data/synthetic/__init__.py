"""Synthetic activations with known ground-truth features."""
