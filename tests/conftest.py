import gc
import os
import signal
from functools import partial

import pytest
import torch
from hypothesis import settings

import sae
from sae.cli import main
from sae.data.synthetic.planted import generate_sparse_dataset
from tests.helpers import interrupts
from tests.helpers.factories import FAST_TRAIN_KWARGS, XSS_PAYLOAD
from tests.helpers.kernels import INT8_MATMULS, force_prefilter
from tests.helpers.language_models import save_tiny_models

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already occupy the cores, as would their subprocesses
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
# At the default threshold of 700 allocations, garbage collection takes about a tenth of the time of imports.
gc.set_threshold(20_000)
# A shell starts background jobs with SIGINT ignored, and the tests that interrupt a run depend on it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=INT8_MATMULS)
def force_int8_prefilter(request, monkeypatch):
    """Route even tiny shapes through each int8 matmul that this processor can run."""
    force_prefilter(monkeypatch, request.param)


@pytest.fixture(scope="session")
def planted_dataset():
    """40,000 activations of width 32, and the 64 feature directions that generated them."""
    return generate_sparse_dataset(40_000, 32, 64, 3)


@pytest.fixture(scope="session")
def activations(planted_dataset):
    return planted_dataset[0]


@pytest.fixture(scope="session")
def trained_run(activations, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "planted"
    return sae.train(activations, out=output_directory, **FAST_TRAIN_KWARGS | {"samples": 200_000})


@pytest.fixture
def interrupt_at_steps(monkeypatch):
    """`interrupt_at_steps(3, 9)` sends this process a signal when a run first reaches each of those steps."""
    return partial(interrupts.interrupt_at_steps, monkeypatch)


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command in this process and returns its stdout."""

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command


@pytest.fixture(scope="session")
def tiny_lm_directory(tmp_path_factory):
    """A directory with one tiny model per family: gpt2, llama, neox, gemma2, albert, bert and t5."""
    directory = tmp_path_factory.mktemp("models")
    save_tiny_models(directory)
    return directory


@pytest.fixture(scope="session")
def text_run(tiny_lm_directory, tmp_path_factory):
    """A run on a tiny causal model, with markup in its name and its text, and characters of several tokens."""
    import transformers as hf

    directory = tmp_path_factory.mktemp("text")
    hf.AutoModelForCausalLM.from_pretrained(tiny_lm_directory / "gpt2").save_pretrained(directory / "lm")
    hf.AutoTokenizer.from_pretrained(tiny_lm_directory / "gpt2").save_pretrained(directory / "lm")
    text = "".join(f"{XSS_PAYLOAD} café 🦜 {index} $x <!--\n" for index in range(70))
    (directory / "text.txt").write_text(text, encoding="utf-8")
    capture_settings = {"model": directory / "lm", "site": 1, "text": directory / "text.txt"}
    output_directory = directory / XSS_PAYLOAD.replace("/", "")
    return sae.train(**capture_settings, out=output_directory, **FAST_TRAIN_KWARGS | {"samples": 60_000})
