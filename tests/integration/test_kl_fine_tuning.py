"""`--kl-tokens`: fine-tuning on the language model's KL divergence."""

import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import kl_div
from torch.testing import assert_close

import sae
from sae.analysis.spliced_forward import SplicedForward
from sae.dashboards.diagnostics import check_run
from sae.data.buffer import open_buffer
from sae.data.token_spans import TokenSpan
from sae.errors import UserError
from sae.lm.sequences import TokenSequence, pad_sequences
from sae.runs.kl_fine_tuning import plan_steps
from sae.training.kl_trainer import KLTrainer
from sae.training.trainer import Trainer
from tests.helpers.files import SAMPLES_DIRECTORY
from tests.helpers.splicing import sample_token_ids, save_causal_model, write_token_table

TRAINING_SETTINGS = {"arch": "topk", "latents": 64, "l0": 4, "samples": 16384, "quiet": True, "report": False}
KL_TOKENS = 1024


@pytest.fixture(scope="module")
def capture_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kl")
    lm = save_causal_model("llama", directory / "lm")
    text_path = write_token_table(sample_token_ids(lm, 80), directory / "text.jsonl")
    return {"model": directory / "lm", "site": 1, "text": text_path}


@pytest.fixture(scope="module")
def base_run(capture_settings, tmp_path_factory):
    return sae.train(**capture_settings, out=tmp_path_factory.mktemp("base"), **TRAINING_SETTINGS)


def assert_equal_weights(first, second):
    assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def call_at_kl_step(monkeypatch, step, function):
    original_step = KLTrainer.step

    def step_and_call(self):
        original_step(self)
        if self.step_count == step:
            function()

    monkeypatch.setattr(KLTrainer, "step", step_and_call)


def test_chunked_kl_gradient_equals_autograd(base_run):
    hooked_model = sae.attach(base_run.sae)
    batch = pad_sequences([TokenSequence([0, 5, 9, 7], [1, 2, 3]), TokenSequence([0, 4], [1])], hooked_model.lm.device)
    replacement = torch.randn(8, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    clean_logits = hooked_model.lm(**batch.to_model_inputs()).logits[batch.kept_mask].detach()
    with hooked_model.replacing(lambda _: replacement, batch.kept_mask):
        logits = hooked_model.lm(**batch.to_model_inputs()).logits[batch.kept_mask]
    expected_kl = kl_div(logits.log_softmax(1), clean_logits.softmax(1), reduction="sum")
    expected_kl.backward()
    forward = SplicedForward(hooked_model)
    forward.chunk_tokens = 3
    kept_mask = batch.kept_mask.flatten()

    kl, gradient = forward.compute_kl_gradient(batch, forward.run_clean(batch), replacement[kept_mask])

    assert_close(kl, expected_kl.detach())
    assert_close(gradient, replacement.grad[kept_mask])


@pytest.mark.parametrize("arch", ["l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated", "pursuit"])
def test_kl_phase_lowers_held_out_kl_at_equal_l0(base_run, arch):
    settings = TRAINING_SETTINGS | {"arch": arch, "kl_tokens": 4096, "downstream_tokens": 500}

    run = sae.train(base_run.folder / "cache", **settings)

    before = run.metrics["before_kl"]
    assert run.sae.name == arch
    assert run.metrics["kl_sae"] < before["kl_sae"]
    assert run.metrics["l0"] == pytest.approx(before["l0"], rel=0.05)


def test_init_alone_fine_tunes_sae_with_sparsity_penalty(base_run):
    cache_directory = base_run.folder / "cache"
    l1_run = sae.train(cache_directory, **TRAINING_SETTINGS | {"arch": "l1", "samples": 2048})

    run = sae.train(cache_directory, init=l1_run.sae, kl_tokens=256, downstream_tokens=0, quiet=True)

    assert not torch.equal(run.sae.w_dec, l1_run.sae.w_dec)


def test_init_alone_fine_tunes_on_data_of_run_and_exports(base_run, tmp_path):
    run = sae.train(init=base_run.folder, kl_tokens=KL_TOKENS, out=tmp_path / "run", quiet=True)

    rows = sae.open_activations(base_run.folder / "cache")[:200]
    assert {record["event"] for record in run.history} == {"methods", "kl", "eval"}
    assert run.history[-2]["tokens"] == KL_TOKENS
    assert run.metrics["before_kl"]["explained_variance"] == pytest.approx(base_run.metrics["explained_variance"])
    assert run.metrics["kl_sae"] < run.metrics["before_kl"]["kl_sae"]
    assert_close(sae.load(run.folder / "before_kl.safetensors")(rows), base_run.sae(rows), atol=1e-4, rtol=1e-4)
    exported = sae.load(sae.export(run.folder, "saelens", tmp_path / "export"))
    assert_close(exported(rows), run.sae(rows), atol=1e-3, rtol=1e-3)
    assert (run.folder / "report.html").exists()
    repeated_run = sae.train(config=run.folder / "config.toml", quiet=True)
    assert_equal_weights(repeated_run.sae, run.sae)


@pytest.mark.parametrize("source", ["cache", "stream", "init"])
def test_interrupted_kl_phase_resumes_exactly(capture_settings, base_run, source, tmp_path, monkeypatch):
    stream_settings = capture_settings | {"stream": True, "tokens": 4000}
    settings = TRAINING_SETTINGS | {"kl_tokens": KL_TOKENS, "downstream_tokens": 0, "samples": 2048}
    if source == "init":
        settings |= {"init": sae.train(**stream_settings, **settings, out=tmp_path / "first").folder, "samples": None}
    else:
        settings |= stream_settings if source == "stream" else {"data": base_run.folder / "cache"}
    expected = sae.train(**settings, out=tmp_path / "expected")
    call_at_kl_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sae.train(**settings, out=tmp_path / "run")
    assert_equal_weights(sae.load(tmp_path / "run"), sae.load(expected.folder / "before_kl.safetensors"))
    monkeypatch.delattr(Trainer, "train_step")

    run = sae.train(out=tmp_path / "run", resume=True, quiet=True, report=False)

    assert_equal_weights(sae.load(run.folder), expected.sae)
    assert run.history[-9:] == expected.history[-9:]
    assert not (run.folder / "kl_checkpoint.safetensors").exists()


def test_kl_phase_resumes_from_stored_sample_checkpoint(base_run, tmp_path, monkeypatch):
    sample_path = SAMPLES_DIRECTORY / "v6/kl_checkpoint.safetensors"
    settings = TRAINING_SETTINGS | {"latents": 16, "samples": 2048, "kl_tokens": KL_TOKENS, "downstream_tokens": 0}
    call_at_kl_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sae.train(base_run.folder / "cache", **settings, out=tmp_path)
    shutil.copy(sample_path, tmp_path)

    run = sae.train(out=tmp_path, resume=True, quiet=True, report=False)

    assert torch.cosine_similarity(run.sae.directions, load_file(sample_path)["model.w_dec"]).min() > 0.99


def test_failed_kl_phase_keeps_trained_sae(base_run, tmp_path, monkeypatch, capsys):
    def raise_out_of_memory():
        raise torch.OutOfMemoryError("out of memory")

    call_at_kl_step(monkeypatch, 2, raise_out_of_memory)

    run = sae.train(base_run.folder / "cache", kl_tokens=KL_TOKENS, out=tmp_path, **TRAINING_SETTINGS)

    assert_equal_weights(sae.load(tmp_path), base_run.sae)
    assert "KL fine-tuning failed" in capsys.readouterr().err
    checks = check_run({"samples": 0, "latents": 64, "kl_tokens": KL_TOKENS}, run.history)
    assert ("KL fine-tuning", "failed") in [check[:2] for check in checks]


def test_sweep_and_set_of_transcoders_fine_tune_every_sae(capture_settings, base_run, tmp_path):
    settings = TRAINING_SETTINGS | {"kl_tokens": KL_TOKENS, "samples": 4096, "downstream_tokens": 500}
    sweep = sae.sweep(base_run.folder / "cache", **settings | {"l0": [3, 6]})
    set_settings = capture_settings | {"site": None, "transcoders": "per-layer", "skip": True}
    set_run = sae.train(**set_settings, **settings, out=tmp_path)

    for run in (*sweep.runs.values(), *set_run.runs.values()):
        assert run.metrics["kl_sae"] < run.metrics["before_kl"]["kl_sae"]
    assert_equal_weights(sae.load(tmp_path), set_run.sae)


@pytest.mark.parametrize(
    "settings, expected_text",
    [
        ({"site": [0, 1]}, "crosscoder"),
        ({"site": None, "transcoders": "cross-layer", "arch": "jumprelu"}, "cross-layer"),
        ({"roles": ["assistant"]}, "--roles"),
        ({"samples": 0}, "only with --init and --kl-tokens"),
    ],
)
def test_unsupported_run_is_refused_before_capture(capture_settings, settings, expected_text, tmp_path):
    with pytest.raises(UserError, match=expected_text):
        sae.train(**capture_settings | TRAINING_SETTINGS | settings, kl_tokens=KL_TOKENS, out=tmp_path)

    assert not (tmp_path / "cache").exists()


def test_run_without_text_is_refused(activations, base_run):
    with pytest.raises(UserError, match="does not record a language model"):
        sae.train(activations, kl_tokens=KL_TOKENS, **TRAINING_SETTINGS)
    with pytest.raises(UserError, match="not a run directory"):
        sae.train(init=base_run.sae, kl_tokens=KL_TOKENS)


def test_training_spans_exclude_held_out_rows(base_run):
    buffer = open_buffer(sae.open_activations(base_run.folder / "cache"), None)
    token_ids, _ = buffer.dataset.tokens.read_tokens(np.arange(len(buffer.dataset)))

    spans = buffer.read_training_spans(len(buffer.dataset))

    assert np.array_equal(np.concatenate([span.token_ids for span in spans]), np.delete(token_ids, buffer.eval_indices))


def test_plan_steps_repeats_spans_only_after_using_all():
    spans = [TokenSpan(np.zeros(64), 1)] * 10

    steps = plan_steps(spans, 1000, np.random.default_rng(0))

    assert [len(step) for step in steps] == [2] * 8
    assert sorted(np.concatenate(steps)[:10]) == list(range(10))
