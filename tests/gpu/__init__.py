"""Tests of the GPU code. They use a GPU if there is one, and otherwise the interpreter and `fake_cuda`."""

import os

import pytest

pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
