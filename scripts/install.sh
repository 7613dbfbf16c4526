#!/usr/bin/env bash
# Install sae into .venv, with any extras, as in: scripts/install.sh dev,dashboards
# On Linux, pip's default torch needs gigabytes of CUDA libraries, so without a GPU install the CPU build first.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
$python -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sae needs Python 3.11 or later. Set PYTHON to such an interpreter.")'
$python -m venv .venv
pip=.venv/bin/pip
if [[ $(uname) == Linux ]] && ! nvidia-smi &> /dev/null && ! $pip show torch &> /dev/null; then
    index_options=(--index-url https://download.pytorch.org/whl/cpu --retries 1)
    cpu_version=$($pip index versions torch "${index_options[@]}" 2> /dev/null | grep -oE '[0-9.]+\+cpu' | head -1) || true
    if [[ -z $cpu_version ]]; then
        echo "Found no CPU build of torch. Install the torch that you want with $pip, and run this again." >&2
        exit 1
    fi
    echo "No NVIDIA GPU was found. Installing torch $cpu_version. For another build, install it with $pip." >&2
    $pip install --quiet --no-deps "torch==$cpu_version" "${index_options[@]}"
fi
$pip install --quiet -e ".${1:+[$1]}"
