"""Each architecture as its paper defines it: dense, on centred inputs, and sharing no code with the package."""

import torch


class StraightThroughStep(torch.autograd.Function):
    """`H(a - θ)`, or with `is_jump` `a H(a - θ)`, with the pseudo-derivatives of JumpReLU."""

    @staticmethod
    def forward(ctx, a, theta, bandwidth, is_full_estimator, is_jump):
        ctx.arguments = (a, theta, bandwidth, is_full_estimator, is_jump)
        return (a > theta) * (a if is_jump else torch.ones_like(a))

    @staticmethod
    def backward(ctx, gradient):
        a, theta, bandwidth, is_full_estimator, is_jump = ctx.arguments
        kernel = (((a - theta).abs() < bandwidth / 2) & (a > 0)).double() / bandwidth
        derivative = torch.zeros_like(a)
        if is_jump:
            kernel = kernel * theta
            derivative += a > theta
        if is_full_estimator:
            derivative += kernel
        return gradient * derivative, -(gradient * kernel).sum(0), None, None, None


def compute_pre_activations(model, x):
    return x @ model.w_enc.T + model.b_enc


def keep_top_k(a, k):
    return torch.zeros_like(a).scatter(-1, a.topk(min(k, a.shape[-1])).indices, 1) * a.relu()


def compute_codes(model, x):
    """Return the dense codes of inference."""
    a = compute_pre_activations(model, x)
    if model.name == "topk":
        return keep_top_k(a, model.options["l0"])
    if model.name == "gated":
        return (a > 0) * (model.r_mag.exp() * (x @ model.w_enc.T) + model.b_mag).relu()
    return a * (a > getattr(model, "threshold", 0))


def compute_output(model, x, z):
    return z @ model.w_dec + model.b_dec + (0 if model.w_skip is None else x @ model.w_skip.T)


def compute_loss(model, x, y, coefficient, dead):
    """Return the training loss for inputs `x`, targets `y` and the mask `dead` of latents that AuxK trains."""

    def compute_error(z):
        return (compute_output(model, x, z) - y).square().sum(1).mean()

    a = compute_pre_activations(model, x)
    z = compute_codes(model, x)
    options = model.options
    other_terms = 0
    if model.name == "l1":
        norms = [rows.norm(dim=1) for rows in model.w_dec.split(model.layout.outputs, 1)]
        other_terms = coefficient * (z * (sum(norms) if len(norms) > 1 else 1)).sum(1).mean()
    if model.name in ("batchtopk", "matryoshka"):
        z = keep_top_k(a.flatten(), options["l0"] * len(x)).view_as(a)
        prefixes = options.get("prefixes", [])[:-1]
        other_terms = sum(compute_error(z * (torch.arange(model.latents) < size)) for size in prefixes)
    if model.name == "jumprelu":
        arguments = (a, model.threshold, options["bandwidth"], options["estimator"] == "full")
        z = StraightThroughStep.apply(*arguments, True)
        other_terms = coefficient * StraightThroughStep.apply(*arguments, False).sum(1).mean()
    if model.name == "gated":
        offset = compute_output(model, x, torch.zeros_like(z)).detach()
        other_terms = (a.relu() @ model.w_dec.detach() + offset - y).square().sum(1).mean()
        other_terms = other_terms + coefficient * a.relu().sum(1).mean()
    if options.get("auxk"):
        residual = (y - compute_output(model, x, z)).detach()
        z_aux = keep_top_k(a.masked_fill(~dead, -torch.inf), model.out_width // 2)
        other_terms = other_terms + options["auxk"] * (residual - z_aux @ model.w_dec).square().sum(1).mean()
    return compute_error(z) + other_terms
