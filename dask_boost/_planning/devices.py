"""Reads the ``device`` parameter, and maps it to the workers' GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_boost._blocks.gpu import cuda_ordinal
from dask_boost._planning.resources import Gpu, WorkerResources
from dask_boost.errors import DeviceError

_GPU = re.compile(r"(?:cuda|gpu)(?::([0-9]+))?")
_SYCL = re.compile(r"sycl(:cpu|:gpu)?(:-1|:[0-9]+)?")
_ON_CPUS = "Set device='cpu' to use the CPUs."


def normalize_device(device: Any) -> str:
    """Return the standard spelling of a device: ``cpu``, ``cuda``, ``cuda:N`` or a ``sycl`` form.

    Raises ``DeviceError`` for a value that names no device.
    """
    if isinstance(device, str):
        gpu = _GPU.fullmatch(device)
        if gpu:
            return "cuda" if gpu[1] is None else f"cuda:{int(gpu[1])}"
        if device == "cpu" or _SYCL.fullmatch(device):
            return device
    raise DeviceError(
        f"device is {device!r}. Choose 'cpu', 'cuda', 'cuda:N', 'gpu', 'gpu:N' or a form of 'sycl'."
    )


def is_cuda(device: str | None) -> bool:
    """Return whether a device, in its standard spelling, is a CUDA GPU."""
    return bool(device and device.startswith("cuda"))


def read_device(params: Mapping[str, Any]) -> tuple[str | None, dict[str, Any], list[str]]:
    """Split the device off XGBoost's parameters, translating outdated ways to set it.

    Returns the device (None if unset), the other parameters, and the outdated settings that were
    found, such as ``gpu_id=0``, for the caller to warn about.
    """
    rest = dict(params)
    device_by_setting = (
        {f"device={rest['device']!r}": normalize_device(rest.pop("device"))}
        if "device" in rest
        else {}
    )
    outdated: dict[str, str | None] = {}
    number = rest.pop("gpu_id", None)
    if number is not None:
        if not re.fullmatch("-1|[0-9]+", str(number)):
            raise DeviceError(f"gpu_id is {number!r}. Leave it unset, and set device.")
        outdated[f"gpu_id={number}"] = None if int(number) < 0 else f"cuda:{int(number)}"
    if rest.get("tree_method") == "gpu_hist":
        rest["tree_method"], outdated["tree_method='gpu_hist'"] = "hist", "cuda"
    predictor = rest.pop("predictor", None)
    if predictor is not None:
        if predictor not in ("auto", "cpu_predictor", "gpu_predictor"):
            raise DeviceError(f"predictor is {predictor!r}. Leave it unset, and set device.")
        # The other predictors could be used with either device, so they imply none.
        outdated[f"predictor={predictor!r}"] = "cuda" if predictor == "gpu_predictor" else None
    device_by_setting |= {setting: device for setting, device in outdated.items() if device}
    if "gpu" in str(rest.get("updater")):
        device_by_setting[f"updater={rest['updater']!r}"] = "cuda"
    # The longest name is the most specific: "cuda:1" agrees with "cuda".
    chosen = max(device_by_setting.values(), key=len, default=None)
    if any(
        device != chosen and not (device == "cuda" and is_cuda(chosen))
        for device in device_by_setting.values()
    ):
        raise DeviceError(
            f"{' and '.join(device_by_setting)} name different devices. Set only device."
        )
    return chosen, rest, list(outdated)


@dataclass(frozen=True)
class DeviceRequest:
    """The device that the user asked for, and what is needed to choose one if they did not."""

    device: str | None
    """The device in its standard spelling, or None to let the data and the workers decide."""
    data_is_on_gpu: bool = False

    def for_training(self, workers: Sequence[WorkerResources]) -> str:
        """Return the device to train on.

        The default is ``cuda`` if any worker is dask-cuda's or the data is on a GPU.
        """
        return self._given_or_default(any(worker.cuda.is_dedicated for worker in workers))

    def for_prediction(self, workers: Sequence[WorkerResources]) -> str:
        """Return the device to predict on, or raise ``DeviceError`` if a worker lacks it.

        Dask chooses where a prediction runs, so every worker must have the device. The default is
        ``cuda`` if all workers are dask-cuda's or the data is on a GPU.
        """
        dedicated = bool(workers) and all(worker.cuda.is_dedicated for worker in workers)
        device = self._given_or_default(dedicated)
        for worker in workers:
            self.on(worker, device)
        return device

    def on(self, worker: WorkerResources, device: str) -> str:
        """Return a worker's own name for the device that it predicts on, such as ``cuda:0``."""
        if not is_cuda(device):
            return device
        gpus, number = _usable_gpus(worker), cuda_ordinal(device)
        if number is None and gpus:
            return f"cuda:{0 if self.data_is_on_gpu else worker.index_on_host % len(gpus)}"
        numbers = [gpu.number for gpu in worker.cuda.gpus] if gpus else []
        if number not in numbers:
            raise DeviceError(
                f"Every worker needs {device}, because Dask chooses where a prediction runs. "
                f"{_why_no_gpu(worker, number)} {_ON_CPUS}"
            )
        return f"cuda:{numbers.index(number)}"

    def _given_or_default(self, workers_are_for_gpus: bool) -> str:
        return self.device or ("cuda" if workers_are_for_gpus or self.data_is_on_gpu else "cpu")


def assign_devices(device: str, workers: Sequence[WorkerResources]) -> list[WorkerResources]:
    """Return the workers that can be ranks on ``device``, each with its own name for the device.

    Every rank needs a card of its own, so this matches as many workers as possible to distinct
    cards. A SYCL device other than the CPU goes to the first worker of each host.
    """
    if not is_cuda(device):
        is_shared = device.startswith("sycl") and not device.startswith("sycl:cpu")
        firsts = {worker.host: worker for worker in reversed(workers)}.values()
        return [replace(w, device=device) for w in workers if not is_shared or w in firsts]
    number = cuda_ordinal(device)
    choices = {
        w.address: [k for k, gpu in enumerate(_usable_gpus(w)) if number in (None, gpu.number)]
        for w in workers
    }
    by_card: dict[str, tuple[WorkerResources, int]] = {}

    def give_gpu(worker: WorkerResources, tried: set[str]) -> bool:
        """Give the worker a free card, or else one whose holder can move to another card."""
        cards = {worker.cuda.gpus[k].card: k for k in choices[worker.address]}
        for card in sorted(cards, key=by_card.__contains__):
            if card not in tried:
                tried.add(card)
                if card not in by_card or give_gpu(by_card[card][0], tried):
                    by_card[card] = worker, cards[card]
                    return True
        return False

    # A worker that has a card never ends up without one, so dask-cuda's workers go first: they
    # hold their GPU's data and settings.
    for worker in sorted(workers, key=lambda worker: not worker.cuda.is_dedicated):
        give_gpu(worker, set())
    ordinals = {worker.address: k for worker, k in by_card.values()}
    return [
        replace(w, device=f"cuda:{ordinals[w.address]}") for w in workers if w.address in ordinals
    ]


def check_ranks(
    device: str, workers: Sequence[WorkerResources], ranks: Sequence[WorkerResources]
) -> None:
    """Raise ``DeviceError`` unless the chosen ``ranks`` can train on ``device``."""
    if workers and not ranks:
        likeliest = max(workers, key=lambda w: (len(w.cuda.gpus), w.cuda.is_dedicated))
        lack = _why_no_gpu(likeliest, cuda_ordinal(device))
        raise DeviceError(f"The device is {device}, and no worker has it. {lack} {_ON_CPUS}")
    for rank in ranks if is_cuda(device) else ():
        if len(ranks) > 1 and not rank.cuda.has_nccl:
            raise DeviceError(
                f"The XGBoost of worker {rank.name} is built without NCCL, which several GPUs "
                "need. Install an XGBoost with NCCL, or name a single worker with workers= on "
                "the matrix."
            )
    # If a broken GPU were silently left out, the user would only notice a slow fit.
    for worker in workers if is_cuda(device) else ():
        if worker.cuda.is_dedicated and not _usable_gpus(worker):
            raise DeviceError(
                f"{_why_no_gpu(worker, None)} To train without that worker, set workers= on the "
                "matrix."
            )


def gpus_of(ranks: Sequence[WorkerResources]) -> frozenset[str]:
    """Return the UUIDs of the GPUs that these ranks have been given."""
    return frozenset(rank.gpu.uuid for rank in ranks if rank.gpu)


def _usable_gpus(worker: WorkerResources) -> Sequence[Gpu]:
    """Return the GPUs that a worker may use. A dask-cuda worker sees all, but owns the first."""
    cuda = worker.cuda
    return () if cuda.obstacle else cuda.gpus[: 1 if cuda.is_dedicated else None]


def _why_no_gpu(worker: WorkerResources, number: int | None) -> str:
    """Return a sentence that says why a worker cannot use GPU ``number``, or any GPU."""
    if worker.cuda.obstacle:
        return f"On worker {worker.name}, {worker.cuda.obstacle}."
    numbers = sorted(gpu.number for gpu in _usable_gpus(worker))
    return f"Worker {worker.name} has its host's GPUs {numbers}, and not GPU {number}."
