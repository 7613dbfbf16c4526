"""SAE files: the native format, checkpoints, and one converter module per external framework.

`loader.load` detects the format of a path. `exporter.write_export` writes a directory for another framework.
"""
