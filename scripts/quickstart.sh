#!/usr/bin/env bash
# Install into .venv, then train an SAE on GPT-2 reading the manual that ships with Python.
# Arguments go to `sae train`, as in: scripts/quickstart.sh --out runs/second --l0 20
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh
mkdir -p runs
.venv/bin/python -X utf8 -c 'from pydoc_data.topics import topics; print(*topics.values())' > runs/python-manual.txt
.venv/bin/sae train configs/quickstart.toml --text runs/python-manual.txt --out runs/quickstart --resume "$@"
