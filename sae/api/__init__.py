"""The public functions. Each validates its arguments and delegates to the packages below it."""
