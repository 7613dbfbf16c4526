"""Recording the activations of arbitrary modules, compared with manually registered hooks."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS

TEXTS = ["The first one, café.", "A second,\nof two lines."]


@pytest.fixture
def convnet():
    """A module in training mode. Its last layer has the wrong shape, so a forward pass must stop before it."""
    return nn.Sequential(nn.Dropout(), nn.Conv2d(3, 5, 2), nn.ReLU(), nn.Linear(99, 1))


@pytest.fixture
def vision_transformer():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, image_size=8, patch_size=2
    )
    return transformers.ViTModel(config).eval()


def compute_convolution_rows(convnet, images):
    """Return the convolution's output without dropout, with one row per pixel."""
    return convnet[1](images).detach().permute(0, 2, 3, 1).reshape(-1, 5)


def capture_with_hook(model, module_name, batch):
    outputs = []
    with model.get_submodule(module_name).register_forward_hook(lambda _module, _args, output: outputs.append(output)):
        model(**batch)
    return outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]


def test_record_disables_dropout_temporarily(convnet):
    images = torch.randn(4, 3, 3, 3)

    actual = torch.cat(list(sae.record(convnet, "2:input", images.split(3))))

    assert_close(actual, compute_convolution_rows(convnet, images))
    assert convnet.training


def test_cache_stores_module_activations_without_tokens(convnet, tmp_path):
    images = torch.randn(4, 3, 3, 3)

    dataset = sae.cache(convnet, "1", inputs=[(images,)], out=tmp_path, quiet=True)

    assert torch.equal(dataset[:], compute_convolution_rows(convnet, images).bfloat16().float())
    assert dataset.tokens is None
    assert convnet.training


def test_record_raises_when_submodule_is_missing(convnet):
    with pytest.raises(sae.UserError, match="no submodule 'conv'"):
        sae.record(convnet, "conv", [])


def test_record_skip_first_drops_class_token(vision_transformer):
    images = torch.randn(64, 3, 8, 8)
    expected = vision_transformer(images, output_hidden_states=True).hidden_states[1][:, 1:].flatten(0, 1)

    actual = torch.cat(list(sae.record(vision_transformer, 0, images.split(16), skip_first=True)))

    assert_close(actual, expected)


def test_train_accepts_recorded_batches(vision_transformer):
    batches = sae.record(vision_transformer, 0, torch.randn(64, 3, 8, 8).split(16))

    assert sae.train(batches, **FAST_TRAIN_KWARGS).metrics["explained_variance"] > 0.3


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("family, blocks_name", [("gpt2", "h"), ("llama", "layers"), ("bert", "encoder.layer")])
def test_record_matches_manual_hook_without_padding(tiny_lm_directory, family, blocks_name, padding_side):
    model_directory = tiny_lm_directory / family
    model = transformers.AutoModel.from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, pad_token="</s>", padding_side=padding_side)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")

    for layer_index in (0, 2):
        expected = capture_with_hook(model, f"{blocks_name}.{layer_index}", batch)[batch["attention_mask"].bool()]
        (actual,) = sae.record(model, layer_index, [batch])
        assert_close(actual, expected)


@pytest.mark.parametrize("family, norm_name", [("gpt2", "h.1.ln_2"), ("llama", "layers.1.post_attention_layernorm")])
def test_record_hook_normalized_excludes_gain(tiny_lm_directory, family, norm_name):
    model = transformers.AutoModel.from_pretrained(tiny_lm_directory / family)
    batches = [torch.tensor([[0, 50, 60]])]
    (expected,) = sae.record(model, norm_name, batches)  # The initial gain is 1.
    model.get_submodule(norm_name).weight.data.normal_()

    (actual,) = sae.record(model, "blocks.1.ln2.hook_normalized", batches)

    assert_close(actual, expected)
