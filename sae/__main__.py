"""`python -m sae`, which is the same as the `sae` command."""

from sae.cli import main

main()
