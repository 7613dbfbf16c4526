"""Load the entries of SAELens' registry here and in SAELens, from stand-in files on a mock hub, and compare them.

    python scripts/check_registry.py [--sample entry|pattern|layout]

An entry agrees if its latents, output, model, sites, context length and weight processing equal SAELens'. It is
rejected if `sae.load` names its format as unsupported without downloading weights. Anything else is a failure, and
makes the exit status 1. Needs sae-lens, and no network.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import sae_lens
import torch
from registry_stand_ins import LATENT_COUNT, WIDTH, Entry, MockHub, build_files
from sae_lens.loading.pretrained_saes_directory import get_config_overrides, get_pretrained_saes_directory
from torch.testing import assert_close
from transformer_lens.supported_models import MODEL_ALIASES

import sae

GROUP_KEY_BY_SAMPLE = {
    "entry": lambda entry: entry,
    "pattern": lambda entry: (entry.release, re.sub(r"\d+", "N", entry.path), entry.activation_scale, entry.layer % 2),
    "layout": lambda entry: (entry.layout, entry.activation_scale is None, "affine" in entry.path),
}
"""One entry is checked for each value of the key."""
HUB_ID_BY_ALIAS = {alias.lower(): hub_id for hub_id, aliases in MODEL_ALIASES.items() for alias in aliases}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def list_entries() -> list[Entry]:
    return [
        Entry(
            release=release.release,
            sae_id=sae_id,
            repository=release.repo_id,
            path=path,
            model_name=release.model,
            layout=release.conversion_func or "sae_lens",
            activation_scale=release.norm_scaling_factor.get(sae_id),
        )
        for release in get_pretrained_saes_directory().values()
        for sae_id, path in release.saes_map.items()
    ]


def load_with_saelens(entry: Entry, hub: MockHub) -> sae_lens.SAE:
    # Several of their loaders hard-code the published sizes.
    overrides = get_config_overrides(entry.release, entry.sae_id)
    overrides |= {"d_in": WIDTH, "d_out": WIDTH, "d_sae": LATENT_COUNT}
    with (
        patch("sae_lens.saes.sae.get_config_overrides", lambda *_: overrides),
        patch.multiple(
            "sae_lens.loading.pretrained_sae_loaders",
            hf_hub_download=hub.hf_hub_download,
            get_safetensors_tensor_shapes=hub.get_tensor_shapes,
        ),
    ):
        model = sae_lens.SAE.from_pretrained(entry.release, entry.sae_id)
    model.turn_off_forward_pass_hook_z_reshaping()
    return model


@torch.no_grad()
def assert_same_outputs(model: sae.SAE, reference: sae_lens.SAE, activation_scale: float) -> None:
    x = torch.randn(8, WIDTH) / activation_scale
    expected_latents = reference.encode(x)
    assert 0 < expected_latents.count_nonzero() < expected_latents.numel()
    assert_close(model.encode(x), expected_latents, **TOLERANCE)
    assert_close(model(x) * activation_scale, reference(x) * activation_scale, **TOLERANCE)


def assert_same_origin(model: sae.SAE, reference: sae_lens.SAE) -> None:
    metadata = reference.cfg.metadata
    loading_options = metadata.model_from_pretrained_kwargs or {}
    site = model.origin_record.inputs[0]
    # SAELens drops the owner of some hub ids, and in Gemma hook_embed is the input of block 0.
    expected_hub_id = HUB_ID_BY_ALIAS.get(metadata.model_name.lower(), metadata.model_name)
    input_hook = metadata.hook_name.replace("hook_embed", "blocks.0.hook_resid_pre")
    is_hook_z = input_hook.endswith("hook_z")
    actual_and_expected = {
        "model": (site.model.rpartition("/")[2], expected_hub_id.rpartition("/")[2]),
        "model has an owner": ("/" in site.model, True),
        "input site": (site.site, input_hook),
        "output site": (model.origin_record.outputs[0].site, metadata.hook_name_out or input_hook),
        "context": (site.context, metadata.context_size),
        "no BOS": (site.prepend_bos is False, metadata.prepend_bos is False),
        "centred": (bool(site.centred), loading_options.get("center_writing_weights", False) and not is_hook_z),
        "value_bias_folded": (bool(site.value_bias_folded), loading_options.get("fold_value_biases", False)),
    }
    for name, (actual, expected) in actual_and_expected.items():
        assert actual == expected, f"{name} is {actual!r}, expected {expected!r}"


def check_entry(entry: Entry, cache_directory: Path) -> str:
    """Return "agrees" or "rejected". Raise AssertionError or UserError for any other outcome."""
    hub = MockHub(cache_directory, entry.repository, build_files(entry))
    with patch.multiple(
        "huggingface_hub", snapshot_download=hub.snapshot_download, list_repo_files=hub.list_repo_files
    ):
        try:
            model = sae.load(f"{entry.repository}/{entry.path}")
        except sae.UserError as error:
            if "unsupported format" not in str(error) or hub.has_downloaded_weights():
                raise
            return "rejected"
    reference = load_with_saelens(entry, hub)
    assert_same_outputs(model, reference, entry.activation_scale or 1.0)
    assert_same_origin(model, reference)
    return "agrees"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", choices=GROUP_KEY_BY_SAMPLE, default="pattern", help="check one entry of each")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    groups = defaultdict(list)
    for entry in list_entries():
        groups[GROUP_KEY_BY_SAMPLE[arguments.sample](entry)].append(entry)

    entry_counts = Counter()
    releases = defaultdict(set)
    for entries in groups.values():
        entry = entries[-1]
        with tempfile.TemporaryDirectory() as cache_directory:
            try:
                outcome = check_entry(entry, Path(cache_directory))
            except (AssertionError, sae.UserError) as error:
                outcome = "failed"
                print(f"{entry.release} {entry.sae_id}: {error}")
        entry_counts[outcome] += len(entries)
        releases[outcome].update(entry.release for entry in entries)

    print(f"Checked {len(groups):,} of {entry_counts.total():,} entries, one per {arguments.sample}.")
    for outcome in ("agrees", "rejected", "failed"):
        fraction = entry_counts[outcome] / entry_counts.total()
        print(f"{outcome}: {entry_counts[outcome]:,} entries ({fraction:.1%}) in {len(releases[outcome])} releases")
    print("Rejected releases:", ", ".join(sorted(releases["rejected"])))
    if entry_counts["failed"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
