"""The tuning of one task: which of its variants are searched, and whether cuBLASLt competes for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from cutlass_backend import kernels
from cutlass_backend.autotune import cublaslt
from cutlass_backend.autotune.measure.gpu import Gpu
from cutlass_backend.autotune.search import WorkloadSearch
from cutlass_backend.autotune.select import Selection
from cutlass_backend.autotune.task import Decision, RunFactory, Task
from cutlass_backend.errors import ToolchainError, UnsupportedError
from cutlass_backend.ir.fusion import Workload
from cutlass_backend.options import Options
from cutlass_backend.runtime.cublaslt import NAME as CUBLASLT

_OUT_OF_MEMORY = Decision(reason="there was too little free GPU memory to tune", cacheable=False)


class TaskTuning:
    """Tasks with a workload in common share its `WorkloadSearch`."""

    def __init__(self, task: Task, searches: Mapping[Workload, WorkloadSearch], options: Options) -> None:
        self.task, self._searches, self._options = task, searches, options
        self._regular = [index for index, variant in enumerate(task.variants) if not variant.backup]
        self._backup = [index for index, variant in enumerate(task.variants) if variant.backup]

    def _searches_of(self, variants: Sequence[int]) -> list[WorkloadSearch]:
        return [self._searches[workload] for index in variants for workload in self.task.variants[index].workloads]

    def _has_kernels(self, variants: Sequence[int]) -> bool:
        return any(search.viable for search in self._searches_of(variants))

    @property
    def searches(self) -> list[WorkloadSearch]:
        """The searches to run now. The backup variant's are among them once no kernel can run any other variant."""
        return self._searches_of(self._regular if self._has_kernels(self._regular) else self._regular + self._backup)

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
        """A decision for Inductor if none of our contenders can run any variant, and otherwise None."""
        searches = self.searches
        if any(search.viable for search in searches):
            return None
        reasons, cacheable = [searches[0].refusal], True
        if self._invites_cublaslt:
            errors = [self._cublaslt_refusal(search.workload) for search in searches]
            if not all(errors):
                return None
            missing = next((error for error in errors if isinstance(error, ToolchainError)), None)
            reasons.append(str(missing or f"{CUBLASLT}: {errors[0]}"))
            # If cuBLASLt is our only contender but is not installed, warn the user and tune again next time.
            cacheable = not missing or not kernels.FAMILIES.keys().isdisjoint(self._options.contenders)
        return Decision(reason="; ".join(filter(None, reasons)), cacheable=cacheable)

    def _offers(self, variants: Sequence[int], gpu: Gpu) -> dict[Workload, cublaslt.Offer]:
        """cuBLASLt's algorithms for each workload. It runs two that differ only in `swapped` alike, so one is tried."""
        distinct: dict[Workload, Workload] = {}
        for search in self._searches_of(variants) if self._invites_cublaslt else ():
            workload = search.workload
            distinct.setdefault(replace(workload, fusion=replace(workload.fusion, swapped=False)), workload)
        return {each: cublaslt.offer(each, gpu) for each in distinct.values() if not self._cublaslt_refusal(each)}

    def conclude(self, rivals: Sequence[RunFactory], gpu: Gpu, is_minor: bool) -> Decision:
        """Races the finalists once the searches are over. `rivals` has Inductor's code for each size."""
        if any(search.out_of_memory for search in self.searches):
            return _OUT_OF_MEMORY
        try:
            variants, offers = self._regular, self._offers(self._regular, gpu)
            if not self._has_kernels(variants):
                variants = variants + self._backup
                if not any(offer.algorithms for offer in offers.values()):
                    offers |= self._offers(self._backup, gpu)
            return Selection(self.task, self._searches, offers, gpu, self._options, is_minor).run(rivals, variants)
        except torch.OutOfMemoryError:
            return _OUT_OF_MEMORY
