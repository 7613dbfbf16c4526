# From the repository's root:
#   wandb sweep configs/wandb-sweep.yaml
#   wandb agent SWEEP_ID
# The parameters are the settings of `sae train`. For a grid, `sae sweep` is quicker, as it reads the data once.
program: scripts/wandb_sweep.py
command: ["${env}", "${interpreter}", "${program}"]
method: bayes
metric: {name: eval/mcc, goal: maximize} # on a cache, which has no truth, use eval/explained_variance
run_cap: 20
parameters:
  data: {value: configs/worlds/flat.toml}
  samples: {value: 2097152}
  arch: {values: [l1, batchtopk, jumprelu]}
  l0: {min: 4.0, max: 16.0}
  lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
