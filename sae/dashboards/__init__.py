"""Metric loggers, run diagnostics and the HTML report."""
