"""Settings. Command-line flags, TOML keys and Python arguments are all generated from the same dataclasses."""
