"""Stands in for dask-cuda, and has its workers' XGBoost pretend that the CPU is a GPU."""

from types import SimpleNamespace

from dask.utils import parse_bytes
from distributed import LocalCluster

from dask_cuda.plugins import Pretend


class Results(dict):
    def __init__(self, limit):
        self.device_buffer = SimpleNamespace(n=limit and parse_bytes(limit))


class LocalCUDACluster(LocalCluster):
    def __init__(self, device_memory_limit=None, **options):
        data = (Results, {"limit": device_memory_limit})
        super().__init__(
            n_workers=0, threads_per_worker=1, data=data, plugins=[Pretend()], **options
        )
        self.scale(2)
        self.wait_for_workers(2)

    def new_worker_spec(self):
        ((name, spec),) = super().new_worker_spec().items()
        rotated = {"CUDA_VISIBLE_DEVICES": f"{name % 2},{1 - name % 2}"}
        return {name: spec | {"options": spec["options"] | {"env": rotated}}}
