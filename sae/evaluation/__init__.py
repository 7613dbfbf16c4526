"""Metrics of a trained SAE: reconstruction, sparsity, feature recovery, sparse probing and comparison."""
