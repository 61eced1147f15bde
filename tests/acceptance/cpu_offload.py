"""The one step of vLLM's offloading that needs CUDA, for its CPU build: copying a block.

With it, all the rest runs as on a GPU: vLLM's connector, its region in /dev/shm and its tiers.
"""

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CpuTieringSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        sizes = self.kv_bytes_per_chunk, self.cpu_page_size_per_worker
        return Copier(kv_caches, SharedOffloadRegion(self._engine_id, self.num_chunks, 0, *sizes))


class Copier(OffloadingWorker):
    def __init__(self, kv_caches, region):
        self._region, self._finished = region, []
        self._pairs = [
            (
                each.tensor.view(torch.int8).view(-1, each.page_size_bytes),
                region.create_next_worker_view(each.page_size_bytes),
            )
            for each in kv_caches.tensors
        ]

    def submit_store(self, job_id, source, target):
        return self._copy(job_id, self._pairs, source, target)

    def submit_load(self, job_id, source, target):
        return self._copy(job_id, [pair[::-1] for pair in self._pairs], source, target)

    def _copy(self, job_id, pairs, source, target):
        for old, new in pairs:
            new[target.block_ids.tolist()] = old[source.block_ids.tolist()]
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy has ended by the time it is submitted."""
