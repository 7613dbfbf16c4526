"""Activation datasets and streams, the cache format, and the shuffle buffers that feed training."""
