"""Runs in circuit-tracer's environment: `python circuit_tracer_worker.py MODEL PROMPT EXPORT_DIRECTORY...`.

It writes `<export directory>.pt`, with the transcoders' activations and outputs and a summary of the attribution graph.
"""

import sys

import torch
from circuit_tracer import ReplacementModel, attribute


def trace_prompt(model_name, prompt, export_directory):
    model = ReplacementModel.from_pretrained(model_name, export_directory, device=torch.device("cpu"))
    token_ids = model.ensure_tokenized(prompt)
    cache, hooks, _ = model.get_caching_hooks(lambda name: name.endswith(model.feature_input_hook))
    with torch.no_grad():
        model.run_with_hooks(token_ids, fwd_hooks=hooks)
        components = model.transcoders.compute_attribution_components(torch.cat(list(cache.values())))
    graph = attribute(prompt, model, max_n_logits=2, max_feature_nodes=16, batch_size=16)
    return {
        "token_ids": token_ids,
        "activations": components["activation_matrix"].to_dense(),
        "outputs": components["reconstruction"],
        "active_features": graph.active_features,
        "adjacency_matrix": graph.adjacency_matrix,
    }


if __name__ == "__main__":
    for directory in sys.argv[3:]:
        torch.save(trace_prompt(sys.argv[1], sys.argv[2], directory), f"{directory}.pt")
