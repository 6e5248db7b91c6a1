"""One task on its way through tuning: which of its variants are in play, and who competes for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from cutlass_backend import kernels
from cutlass_backend.autotune import cublaslt
from cutlass_backend.autotune.final import Final
from cutlass_backend.autotune.gpu import Gpu
from cutlass_backend.autotune.rotation import Entrant
from cutlass_backend.autotune.search import Heat
from cutlass_backend.autotune.task import Decision, Task
from cutlass_backend.errors import ToolchainError, UnsupportedError
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.options import Options
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT

_OUT_OF_MEMORY = Decision(reason="there was too little free GPU memory to tune", lasting=False)


class Contest:
    def __init__(self, task: Task, heats: Mapping[Workload, Heat], options: Options) -> None:
        self.task, self._heats, self._options = task, heats, options
        self._regular = [index for index, variant in enumerate(task.variants) if not variant.reserve]
        self._reserve = [index for index, variant in enumerate(task.variants) if variant.reserve]

    def _heats_of(self, variants: Sequence[int]) -> list[Heat]:
        return [self._heats[workload] for index in variants for workload in self.task.variants[index].workloads]

    def _has_kernels(self, variants: Sequence[int]) -> bool:
        return any(heat.hopeful for heat in self._heats_of(variants))

    @property
    def heats(self) -> list[Heat]:
        """Those to search now. The reserve comes in once no kernel is left that could run another variant."""
        return self._heats_of(self._regular if self._has_kernels(self._regular) else self._regular + self._reserve)

    @property
    def _invites_cublaslt(self) -> bool:
        options = self._options
        return CUBLASLT in options.contenders and (options.max_autotune or not self._has_kernels(self._regular))

    def _cublaslt_refusal(self, workload: Workload) -> Exception | None:
        try:
            cublaslt.admit(workload.fusion, self._options)
        except (UnsupportedError, ToolchainError) as error:
            return error
        return None

    def refusal(self) -> Decision | None:
        """The decision, if none of our contenders can run any variant."""
        heats = self.heats
        if any(heat.hopeful for heat in heats):
            return None
        reasons, lasting = [heats[0].refusal], True
        if self._invites_cublaslt:
            errors = [self._cublaslt_refusal(heat.workload) for heat in heats]
            if not all(errors):
                return None
            missing = next((error for error in errors if isinstance(error, ToolchainError)), None)
            reasons.append(str(missing or f"{CUBLASLT}: {errors[0]}"))
            # Only a user who asked for it alone is warned, and gets another try once it is installed.
            lasting = not missing or not kernels.FAMILIES.keys().isdisjoint(self._options.contenders)
        return Decision(reason="; ".join(filter(None, reasons)), lasting=lasting)

    def _offers(self, variants: Sequence[int], gpu: Gpu) -> dict[Workload, cublaslt.Offer]:
        """The order of the operands means nothing to the library, so it runs for one of two such variants."""
        distinct: dict[Workload, Workload] = {}
        for heat in self._heats_of(variants) if self._invites_cublaslt else ():
            workload = heat.workload
            distinct.setdefault(replace(workload, fusion=replace(workload.fusion, swapped=False)), workload)
        return {each: cublaslt.offer(each, gpu) for each in distinct.values() if not self._cublaslt_refusal(each)}

    def decide(self, rivals: Sequence[Entrant], gpu: Gpu) -> Decision:
        """After the search."""
        if any(heat.out_of_memory for heat in self.heats):
            return _OUT_OF_MEMORY
        try:
            variants, offers = self._regular, self._offers(self._regular, gpu)
            if not self._has_kernels(variants):
                variants = variants + self._reserve
                if not any(offer.algorithms for offer in offers.values()):
                    offers |= self._offers(self._reserve, gpu)
            return Final(self.task, self._heats, offers, gpu, self._options).decide(rivals, variants)
        except torch.OutOfMemoryError:
            return _OUT_OF_MEMORY
