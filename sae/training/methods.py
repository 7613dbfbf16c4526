"""Which of this project's own training methods a run uses. docs/methods.md describes them under the same names."""

from sae.training.resolved_config import ResolvedConfig, get_model_class


def list_enabled_methods(config: ResolvedConfig) -> list[str]:
    """Return the names for the run's "methods" log record, which its report and its model card repeat."""
    if config.samples == 0:  # The run only fine-tunes on KL.
        return []
    has_penalty = not get_model_class(config).HAS_FIXED_L0
    is_enabled_by_name = {
        "L0 controller": has_penalty and config.coefficient is None,
        "data initialization": config.data_init,
        "row-wise optimizer": config.optimizer == "rowwise",
        "bias learning rate": config.scale_bias_lr,
        "residual resampling": config.resample == "residual",
        "resampling at a set firing rate": config.resample in ("residual", "classic"),
        "recycling": config.recycle,
        "absorption penalty": config.untangle,
        "unmerging": config.unmerge,
        "Cauchy loss": config.robust,
        "shrinkage correction": config.unshrink,
        "encoder distillation": config.distill,
        "massive-dimension scaling": config.scale_massive,
        "outlier clipping": config.clip_outliers,
        "drift correction": config.correct_drift,
    }
    return [name for name, is_enabled in is_enabled_by_name.items() if is_enabled]
