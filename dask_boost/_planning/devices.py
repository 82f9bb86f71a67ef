"""Reads the ``device`` parameter, and maps it to the workers' GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_boost._blocks.gpu import number_in
from dask_boost._planning.resources import Gpu, WorkerResources
from dask_boost.errors import DeviceError

_GPU = re.compile(r"(?:cuda|gpu)(?::([0-9]+))?")
_SYCL = re.compile(r"sycl(:cpu|:gpu)?(:-1|:[0-9]+)?")
_ON_CPUS = "Set device='cpu' to use the CPUs."


def spelled(device: Any) -> str:
    """``cpu``, ``cuda``, ``cuda:N``, or a form of ``sycl``."""
    if isinstance(device, str):
        if gpu := _GPU.fullmatch(device):
            return "cuda" if gpu[1] is None else f"cuda:{int(gpu[1])}"
        if device == "cpu" or _SYCL.fullmatch(device):
            return device
    raise DeviceError(
        f"device is {device!r}. Choose 'cpu', 'cuda', 'cuda:N', 'gpu', 'gpu:N' or a form of 'sycl'."
    )


def is_cuda(device: str | None) -> bool:
    return bool(device and device.startswith("cuda"))


def read_device(params: Mapping[str, Any]) -> tuple[str | None, dict[str, Any], list[str]]:
    """The device if any is set, the other parameters, and the outdated settings among them all."""
    rest = dict(params)
    said = {f"device={rest['device']!r}": spelled(rest.pop("device"))} if "device" in rest else {}
    outdated: dict[str, str | None] = {}
    if (number := rest.pop("gpu_id", None)) is not None:
        if not re.fullmatch("-1|[0-9]+", str(number)):
            raise DeviceError(f"gpu_id is {number!r}. Leave it unset, and set device.")
        outdated[f"gpu_id={number}"] = None if int(number) < 0 else f"cuda:{int(number)}"
    if rest.get("tree_method") == "gpu_hist":
        rest["tree_method"], outdated["tree_method='gpu_hist'"] = "hist", "cuda"
    if (predictor := rest.pop("predictor", None)) is not None:
        if predictor not in ("auto", "cpu_predictor", "gpu_predictor"):
            raise DeviceError(f"predictor is {predictor!r}. Leave it unset, and set device.")
        # The others went with training on either device.
        outdated[f"predictor={predictor!r}"] = "cuda" if predictor == "gpu_predictor" else None
    said |= {setting: device for setting, device in outdated.items() if device}
    if "gpu" in str(rest.get("updater")):
        said[f"updater={rest['updater']!r}"] = "cuda"
    chosen = max(said.values(), key=len, default=None)
    if any(
        device != chosen and not (device == "cuda" and is_cuda(chosen)) for device in said.values()
    ):
        raise DeviceError(f"{' and '.join(said)} name different devices. Set only device.")
    return chosen, rest, list(outdated)


@dataclass(frozen=True)
class DeviceRequest:
    """A device, which the data and the workers decide if the user has not."""

    device: str | None
    data_is_on_gpu: bool = False

    def for_training(self, workers: Sequence[WorkerResources]) -> str:
        return self._unless_given(any(worker.cuda.is_dedicated for worker in workers))

    def for_prediction(self, workers: Sequence[WorkerResources]) -> str:
        """Dask chooses where a prediction runs, so every worker must have the device."""
        dedicated = bool(workers) and all(worker.cuda.is_dedicated for worker in workers)
        device = self._unless_given(dedicated)
        for worker in workers:
            self.on(worker, device)
        return device

    def on(self, worker: WorkerResources, device: str) -> str:
        """What the worker calls the device that it predicts on."""
        if not is_cuda(device):
            return device
        gpus, number = _usable(worker), number_in(device)
        if number is None and gpus:
            return f"cuda:{0 if self.data_is_on_gpu else worker.index_on_host % len(gpus)}"
        numbers = [gpu.number for gpu in worker.cuda.gpus] if gpus else []
        if number not in numbers:
            raise DeviceError(
                f"Predicting on {device} needs it on every worker, as Dask chooses where. "
                f"{_lack(worker, number)} {_ON_CPUS}"
            )
        return f"cuda:{numbers.index(number)}"

    def _unless_given(self, workers_are_for_gpus: bool) -> str:
        return self.device or ("cuda" if workers_are_for_gpus or self.data_is_on_gpu else "cpu")


def assign(device: str, workers: Sequence[WorkerResources]) -> list[WorkerResources]:
    """The workers that can be ranks, each with its own name for its device."""
    if not is_cuda(device):
        is_shared = device.startswith("sycl") and not device.startswith("sycl:cpu")
        firsts = {worker.host: worker for worker in reversed(workers)}.values()
        return [replace(w, device=device) for w in workers if not is_shared or w in firsts]
    number = number_in(device)
    choices = {
        w.address: [k for k, gpu in enumerate(_usable(w)) if number in (None, gpu.number)]
        for w in workers
    }
    by_card: dict[str, tuple[WorkerResources, int]] = {}

    def give_gpu(worker: WorkerResources, tried: set[str]) -> bool:
        """On a free card, or else on one whose holder can move to another."""
        cards = {worker.cuda.gpus[k].card: k for k in choices[worker.address]}
        for card in sorted(cards, key=by_card.__contains__):
            if card not in tried:
                tried.add(card)
                if card not in by_card or give_gpu(by_card[card][0], tried):
                    by_card[card] = worker, cards[card]
                    return True
        return False

    # Once seated a worker stays so, and those of dask-cuda have their GPU's data and settings.
    for worker in sorted(workers, key=lambda worker: not worker.cuda.is_dedicated):
        give_gpu(worker, set())
    ordinals = {worker.address: k for worker, k in by_card.values()}
    return [
        replace(w, device=f"cuda:{ordinals[w.address]}") for w in workers if w.address in ordinals
    ]


def check_ranks(
    device: str, workers: Sequence[WorkerResources], ranks: Sequence[WorkerResources]
) -> None:
    if workers and not ranks:
        likeliest = max(workers, key=lambda w: (len(w.cuda.gpus), w.cuda.is_dedicated))
        lack = _lack(likeliest, number_in(device))
        raise DeviceError(f"The device is {device}, and no worker has it. {lack} {_ON_CPUS}")
    for rank in ranks if is_cuda(device) else ():
        if len(ranks) > 1 and not rank.cuda.has_nccl:
            raise DeviceError(
                f"The XGBoost of worker {rank.name} is built without NCCL, which several GPUs "
                "need. Install one with it, or keep the matrix to one worker with workers=."
            )
    # Leaving out a GPU that is out of order would only show as a slow fit.
    for worker in workers if is_cuda(device) else ():
        if worker.cuda.is_dedicated and not _usable(worker):
            raise DeviceError(
                f"{_lack(worker, None)} Or leave it out, with workers= on the matrix."
            )


def gpus_within_reach(device: str | None, workers: Sequence[WorkerResources]) -> frozenset[str]:
    """Fits on different workers still take turns if they may get the same GPU."""
    number = number_in(device or "")
    usable = (gpu for worker in workers if is_cuda(device) for gpu in _usable(worker))
    return frozenset(gpu.uuid for gpu in usable if number in (None, gpu.number))


def _usable(worker: WorkerResources) -> Sequence[Gpu]:
    """A worker of dask-cuda sees all GPUs, and its own comes first."""
    cuda = worker.cuda
    return () if cuda.obstacle else cuda.gpus[: 1 if cuda.is_dedicated else None]


def _lack(worker: WorkerResources, number: int | None) -> str:
    if worker.cuda.obstacle:
        return f"On worker {worker.name}, {worker.cuda.obstacle}."
    numbers = sorted(gpu.number for gpu in _usable(worker))
    return f"Worker {worker.name} has its host's GPUs {numbers}, and not GPU {number}."
