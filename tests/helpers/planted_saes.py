"""SAEs with known recovery faults, on data whose ground-truth features are the coordinate axes."""

import torch
from torch.nn.functional import normalize

from sae.models import L1

FEATURES = torch.eye(64)


def make_hierarchical_data():
    """Return binary rows, [6000, 64], which equal their own feature strengths. Features 1 and 2 are children of 0."""
    torch.manual_seed(0)
    active_mask = torch.rand(6000, 64) < 0.05
    category = torch.randint(12, (6000,))
    active_mask[:, 0] = category < 3
    active_mask[:, 1] = category == 0
    active_mask[:, 2] = category == 1
    return active_mask.float()


def make_sae_from_directions(decoder_rows, encoder_rows=None, threshold=0.1):
    """Return an SAE whose latent i fires when `x @ encoder_rows[i]` exceeds its threshold. The default is tied."""
    decoder = torch.stack(list(decoder_rows))
    encoder = decoder if encoder_rows is None else torch.stack(list(encoder_rows))
    model = L1(decoder.shape[1], len(decoder)).requires_grad_(False)
    model.w_dec.copy_(normalize(decoder, dim=1))
    model.w_enc.copy_(encoder)
    model.b_enc.copy_(-torch.as_tensor(threshold))
    return model


def make_faulty_sae(fault):
    """Return the ground-truth SAE of `make_hierarchical_data`, modified to have `fault`."""
    decoder = list(FEATURES)
    encoder = list(FEATURES)
    thresholds = [0.1] * len(FEATURES)

    def add_latent(decoder_row, encoder_row, threshold):
        decoder.append(decoder_row)
        encoder.append(encoder_row)
        thresholds.append(threshold)

    def remove_latent(index):
        del decoder[index], encoder[index], thresholds[index]

    if fault == "missed":
        remove_latent(9)
    elif fault == "split":
        decoder[0] = FEATURES[0] + 0.1 * FEATURES[30]
        encoder[0] = FEATURES[0] - FEATURES[1]
        thresholds[0] = 0.5
        add_latent(FEATURES[0] - 0.1 * FEATURES[30], FEATURES[1], threshold=0.5)
    elif fault == "merged":
        decoder[9] = FEATURES[9] + 0.8 * FEATURES[63]
        encoder[9] = decoder[9]
        remove_latent(63)
    elif fault in ("absorbed", "partly absorbed"):
        parent_weight = 1 if fault == "absorbed" else 0.4
        decoder[1] = FEATURES[1] + parent_weight * FEATURES[0]
        encoder[0] = FEATURES[0] - FEATURES[1]
    elif fault == "fully absorbed":
        decoder[0] = -FEATURES[0]
        thresholds[0] = 9
        decoder[1] = FEATURES[1] + FEATURES[0]
        decoder[2] = FEATURES[2] + FEATURES[0]
    elif fault == "rare extra latents":
        add_latent(FEATURES[5] + FEATURES[6], FEATURES[5] + FEATURES[6], threshold=1.5)
        add_latent(FEATURES[7], FEATURES[7] + FEATURES[8], threshold=1.5)
    elif fault != "none":
        raise ValueError(f"Unknown fault {fault!r}")
    return make_sae_from_directions(decoder, encoder, thresholds)
