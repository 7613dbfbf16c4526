"""SAEs and transcoders in plain PyTorch, with autograd and fused Adam: the script that a researcher would write."""

from statistics import NormalDist

import torch
from torch import Tensor, nn

DECAY_FRACTION = 0.2
CONTROLLER_GAIN = 0.03


class PlainSAE(nn.Module):
    """A ReLU SAE, or a TopK SAE if `k` is given, for centred and scaled activations.

    An autoencoder has a unit-norm decoder, whose transpose is the initial encoder. With `target_width`, it is a
    transcoder, whose decoder starts at zero.
    """

    def __init__(self, width: int, latent_count: int, k: int | None, target_width: int | None = None) -> None:
        super().__init__()
        self.k = k
        self.is_transcoder = target_width is not None
        directions = nn.functional.normalize(torch.randn(latent_count, width), dim=1)
        self.w_enc = nn.Parameter(directions.clone())
        self.w_dec = nn.Parameter(torch.zeros(latent_count, target_width) if self.is_transcoder else directions)
        self.b_enc = nn.Parameter(torch.zeros(latent_count))
        self.b_dec = nn.Parameter(torch.zeros(target_width or width))

    def encode(self, x: Tensor) -> Tensor:
        """Return the ReLU of the pre-activations, [batch, latents], before any top-k selection."""
        return nn.functional.linear(x if self.is_transcoder else x - self.b_dec, self.w_enc, self.b_enc).relu_()

    def run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activations, [batch, latents] or [batch, k], and the output, [batch, target_width]."""
        z = self.encode(x)
        if self.k is None:
            return z, torch.addmm(self.b_dec, z, self.w_dec)
        values, indices = z.topk(self.k, sorted=False)
        decoded = nn.functional.embedding_bag(indices, self.w_dec, per_sample_weights=values, mode="sum")
        return values, decoded + self.b_dec

    def forward(self, x: Tensor) -> Tensor:
        _, x_hat = self.run(x)
        return x_hat

    def run_dense(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Like `run`, but the activations are always [batch, latents]."""
        z = self.encode(x)
        if self.k is not None:
            values, indices = z.topk(self.k, sorted=False)
            z = torch.zeros_like(z).scatter(1, indices, values)
        return z, torch.addmm(self.b_dec, z, self.w_dec)


class PlainLayers(nn.Module):
    """One TopK `PlainSAE` for each layer, on the concatenated columns of all layers.

    Args:
        transcoders: None for autoencoders, "per-layer", or "cross-layer", in which a layer also writes to later ones.
    """

    def __init__(self, layer_count: int, width: int, latent_count: int, k: int, transcoders: str | None) -> None:
        super().__init__()
        self.k = k
        self.width = width
        target_widths = {
            None: [None] * layer_count,
            "per-layer": [width] * layer_count,
            "cross-layer": [width * (layer_count - layer) for layer in range(layer_count)],
        }[transcoders]
        self.members = nn.ModuleList(PlainSAE(width, latent_count, k, target_width) for target_width in target_widths)

    def run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activations, [batch, layers * k], and the output, [batch, layers * width]."""
        values = []
        x_hat = torch.zeros_like(x)
        for layer, member in enumerate(self.members):
            start = layer * self.width
            member_values, output = member.run(x[:, start : start + self.width])
            values.append(member_values)
            x_hat[:, start : start + output.shape[1]] += output
        return torch.cat(values, 1), x_hat


class PlainTrainer:
    """Adam with a final linear decay. The L1 coefficient of a ReLU SAE is adjusted after each step, to reach `l0`."""

    def __init__(self, model: PlainSAE | PlainLayers, lr: float, step_count: int, l0: float) -> None:
        self.model = model
        self.l0 = l0
        self.coefficient = 1.0
        if model.k is None:
            # Pre-activations start as standard normal. From a zero bias, a short run would overshoot the coefficient.
            nn.init.constant_(model.b_enc, NormalDist().inv_cdf(l0 / len(model.b_enc)))
        self.optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(1, (step_count - step) / (DECAY_FRACTION * step_count))
        )
        members = [module for module in model.modules() if isinstance(module, PlainSAE)]
        self.unit_norm_decoders = [member.w_dec for member in members if not member.is_transcoder]

    def train_step(self, x: Tensor, target: Tensor | None = None) -> None:
        """Take one step on `x`, [batch, width]. An autoencoder needs no `target`."""
        z, x_hat = self.model.run(x)
        loss = (x_hat - (x if target is None else target)).square().sum()
        if self.model.k is None:
            loss = loss + self.coefficient * z.sum()
            l0_ratio = int(z.count_nonzero()) / (self.l0 * len(x))
            self.coefficient *= min(2, max(0.5, l0_ratio)) ** CONTROLLER_GAIN
        self.optimizer.zero_grad()
        (loss / len(x)).backward()
        with torch.no_grad():
            for decoder in self.unit_norm_decoders:
                decoder.grad -= torch.linalg.vecdot(decoder.grad, decoder)[:, None] * decoder
            self.optimizer.step()
            for decoder in self.unit_norm_decoders:
                decoder /= decoder.norm(dim=1, keepdim=True)
        self.scheduler.step()
