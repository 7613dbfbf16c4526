"""The peers of the wide benchmark, and the comparison of a function and a command of `sae` with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from wide.cost import measure_call, measure_command, measure_import
from wide.results import Comparison, Cost, JobResult


class Peer(NamedTuple):
    name: str
    module_names: tuple[str, ...]
    """The modules that a program must import for its job, explicitly or on first use."""


GPT2_MODULES = (
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
)
SAELENS = Peer("SAELens", ("sae_lens",))
SPARSIFY = Peer("sparsify", ("sparsify",))
TRANSFORMER_LENS = Peer("TransformerLens", ("sae_lens",))
PYTORCH = Peer("PyTorch", ("torch",))
PYTORCH_TRAINING = Peer("PyTorch", ("torch", "torch._dynamo"))  # torch.optim imports the second.
PYTORCH_LM = Peer("PyTorch", GPT2_MODULES)
PEERS = (SAELENS, SPARSIFY, TRANSFORMER_LENS, PYTORCH, PYTORCH_TRAINING, PYTORCH_LM)


def compare_calls(
    function: Callable[[], object],
    peer_functions: Mapping[Peer, Callable[[], object]],
    command_arguments: Sequence[object] | None = None,
) -> JobResult:
    """Measure `function`, each of `peer_functions`, and the `sae` command with `command_arguments` if there are any."""
    peer_costs = {peer: measure_call(peer_function) for peer, peer_function in peer_functions.items()}
    return compare_with_costs(function, peer_costs, command_arguments)


def compare_with_costs(
    function: Callable[[], object], peer_costs: Mapping[Peer, Cost], command_arguments: Sequence[object] | None = None
) -> JobResult:
    """Like `compare_calls`, for peers that have been measured."""
    cost = measure_call(function)
    comparisons = {peer: Comparison(peer.name, cost, peer_cost) for peer, peer_cost in peer_costs.items()}
    command = compare_command(comparisons, lambda _: command_arguments) if command_arguments else None
    return JobResult(list(comparisons.values()), command)


def compare_command(
    comparisons: Mapping[Peer, Comparison], get_arguments: Callable[[Comparison], Sequence[object]]
) -> Comparison:
    """Compare the `sae` command with the fastest peer program, whose cost is taken to be its imports plus its work.

    Args:
        comparisons: The measurements of the Python function.
        get_arguments: Returns the arguments with which the command repeats one of those measurements.
    """
    program_costs = {}
    for peer, comparison in comparisons.items():
        import_cost = measure_import(peer.module_names)
        work_cost = comparison.peer_cost
        program_costs[peer] = Cost(import_cost.seconds + work_cost.seconds, import_cost.mib + work_cost.mib)
    fastest_peer = min(program_costs, key=lambda peer: program_costs[peer].seconds)
    cost = measure_command(*get_arguments(comparisons[fastest_peer]))
    return replace(comparisons[fastest_peer], cost=cost, peer_cost=program_costs[fastest_peer])


def format_flags(**settings: object) -> list[object]:
    """Return the command-line flags of Python keyword arguments."""
    flags: list[object] = []
    for name, value in settings.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.extend(value if isinstance(value, list) else [value])
    return flags


def scale_seconds(cost: Cost, factor: float) -> Cost:
    return replace(cost, seconds=factor * cost.seconds)
