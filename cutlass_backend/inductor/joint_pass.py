"""Our pass over the joint graph. It prepares for the fusion pass, and makes the rewrites that span both graphs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from cutlass_backend import serial
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.compat import CustomGraphPass, inductor, inductor_config
from cutlass_backend.inductor.graph_pass import uuid_of
from cutlass_backend.inductor.hook import JOINT_HOOK, Passes, passes_on
from cutlass_backend.inductor.joint import attention, chunks, experts, exponentials, masks, norms, scalings, thin
from cutlass_backend.inductor.settings import TorchSettings
from cutlass_backend.ir.operands import Role
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.options import Options, portable
from cutlass_backend.runtime.dispatch import describe_device
from cutlass_backend.version import fingerprint


@dataclass(frozen=True)
class JointPass(CustomGraphPass):
    options: Options
    previous: Passes = ()  # the user's own passes, which run first

    def __call__(self, graph: Graph) -> None:
        for each in self.previous:
            each(graph)
        before = {node: (node.args, node.kwargs) for node in graph.nodes}
        if self.options.loss_memory == "low":
            chunks.compute_losses_in_chunks(graph)
        if self.options.epilogue_fusion and not inductor_config.emulate_precision_casts:
            self._prepare(graph)
        if any(before.get(node) != (node.args, node.kwargs) for node in graph.nodes):
            inductor.pattern_matcher.stable_topological_sort(graph)
            graph.eliminate_dead_code()

    def _prepare(self, graph: Graph) -> None:
        if (arch := self.arch(graph)) is None:
            return
        families = [FAMILIES[name] for name in self.options.contenders if name in FAMILIES]
        if families:
            attention.share_heads(graph)
            masks.make_causal(graph)
            experts.gather_by_index(graph)
            experts.sum_without_atomics(graph)
            scalings.scale_the_products(graph)
            thin.share_inputs(graph)
            thin.share_gradients(graph)
        able = [] if TorchSettings.current().deterministic else [each for each in families if each.runs_on(arch)]
        if any({Role.K_INDEX, Role.OFFSETS} <= each.roles for each in able):
            experts.gather_again(graph)
        if any(each.reduces for each in able) and self.options.loss_memory != "low":
            exponentials.store_exponentials(graph)
        if any(Role.NORM in each.roles for each in able):
            norms.normalise_again(graph, has_named_sizes=bool(self.options.tune_sizes))

    def arch(self, graph: Graph) -> int | None:
        """Of the card that the graph runs on, if any."""
        values = map(value_of, graph.find_nodes(op="placeholder"))
        on_a_card = (value for value in values if isinstance(value, torch.Tensor) and value.is_cuda)
        return next((describe_device(value.device.index).arch for value in on_a_card), None)

    def uuid(self) -> Any:
        earlier = uuid_of(self.previous)
        return earlier and serial.digest(fingerprint(), portable(self.options), TorchSettings.current(), earlier)


def users_joint_passes(patches: Mapping[str, Any]) -> Passes:
    """Those that these settings of Inductor's leave on the joint graph's hook, without ours."""
    found = passes_on(patches.get(JOINT_HOOK, getattr(inductor_config, JOINT_HOOK)))
    return tuple(each for one in found for each in (one.previous if isinstance(one, JointPass) else [one]))


def with_joint_pass(patches: Mapping[str, Any], options: Options) -> dict[str, Any]:
    return {**patches, JOINT_HOOK: JointPass(options, users_joint_passes(patches))}
