"""Sparse probing with the datasets, splits, latent ranking and classifier of the `sae-probes` package."""

import warnings

import torch
from evidence.split_model import SplitGPT2
from torch import Tensor

import sae

DATASETS = (
    "5_hist_fig_ismale",
    "21_headline_istrump",
    "54_cs_tf",
    "77_second-derivative",
    "87_glue_cola",
    "92_glue_sst2",
    "105_click_bait",
    "114_nyc_borough_Manhattan",
    "117_us_state_FL",
    "120_us_timezone_Chicago",
    "123_world_country_United_Kingdom",
    "126_art_type_book",
    "129_arith_mc_A",
    "130_temp_cat_Frequency",
    "133_context_type_Causality",
    "148_twt_emotion_worry",
    "154_athlete_sport_football",
)
"""The datasets whose prompts average at most 80 characters. Of those that share a source, only the first is used."""
SPLIT_SIZE = 200
"""The number of training prompts, and of test prompts. The package's defaults are 1,024 and all others."""
LATENT_COUNTS = (1, 5)
PROBE_SEED = 42


def prepare_dataset(lm: SplitGPT2, name: str) -> dict[str, Tensor]:
    """Return the last-token activations and the labels of a balanced training split and test split."""
    from sae_probes.utils_data import get_train_test_indices, get_yvals, read_numbered_dataset_df

    prompts = read_numbered_dataset_df(name)["prompt"]
    labels = get_yvals(name)
    train_indices, test_indices = get_train_test_indices(labels, SPLIT_SIZE, SPLIT_SIZE, seed=PROBE_SEED)
    return {
        "x_train": lm.capture_last_tokens(prompts.iloc[train_indices].tolist()),
        "x_test": lm.capture_last_tokens(prompts.iloc[test_indices].tolist()),
        "y_train": torch.from_numpy(labels[train_indices]),
        "y_test": torch.from_numpy(labels[test_indices]),
    }


@torch.no_grad()
def measure_probing(model: sae.SAE, datasets: list[dict[str, Tensor]]) -> dict[str, list[float]]:
    """Return the test accuracy on each dataset, under the key `accuracy_<k>` for a probe on k latents."""
    from sae_probes.run_sae_evals import get_sorted_indices, mean_act_normalization
    from sae_probes.utils_training import find_best_reg

    accuracies = {f"accuracy_{count}": [] for count in LATENT_COUNTS}
    decoder_norms = model.w_dec.norm(dim=1)
    for dataset in datasets:
        # The classifier is regularized, so all SAEs need the same units: those of a unit-norm decoder.
        z_train = model.encode(dataset["x_train"]) * decoder_norms
        z_test = model.encode(dataset["x_test"]) * decoder_norms
        ranking = get_sorted_indices(z_train, dataset["y_train"], mean_act_normalization)
        for count in LATENT_COUNTS:
            latents = ranking[:count]
            # scikit-learn warns of the deprecated `penalty` argument, and of the weakest penalties not converging.
            with warnings.catch_warnings(action="ignore"):
                result = find_best_reg(
                    z_train[:, latents].numpy(),
                    dataset["y_train"].numpy(),
                    z_test[:, latents].numpy(),
                    dataset["y_test"].numpy(),
                    penalty="l1",
                    seed=PROBE_SEED,
                )
            accuracies[f"accuracy_{count}"].append(result.metrics.test_acc)
    return accuracies
