import itertools
from dataclasses import replace

import numpy as np
import pytest

from dask_boost import DeviceError
from dask_boost._planning.devices import (
    DeviceRequest,
    assign_devices,
    check_ranks,
    gpus_of,
    read_device,
)
from dask_boost._planning.resources import Cuda, Gpu, Probe, assign_resources


def gpu(host, number):
    """A pair is a MIG instance of a card."""
    place = number if isinstance(number, tuple) else (number,)
    return Gpu(host + ".".join(map(str, place)), f"{host}{place[0]}", "A100", place)


def cluster(*workers):
    """Each is its host, the GPUs that it sees, and whether it is dask-cuda's."""
    probes = []
    for name, (host, numbers, *dedicated) in enumerate(workers):
        gpus = tuple(gpu(host, number) for number in numbers)
        cuda = Cuda(gpus, None if gpus else "there is no GPU", bool(dedicated))
        probes.append(
            Probe(str(name), str(name), host, 1, 8, frozenset(range(8)), "", 1, 1, cuda=cuda)
        )
    return assign_resources(probes)


def mapped(device, workers):
    return {w.name: (w.device, w.gpu.uuid) for w in assign_devices(device, workers)}


ROTATED = cluster(*((host, np.roll([0, 1, 2], -i), True) for host in "ab" for i in range(3)))
PLAIN = cluster(*[("a", [0, 1])] * 3)
MIXED = cluster(("a", []), ("b", [0], True), ("b", [0, 1]))


@pytest.mark.parametrize(
    ("params", "device", "outdated"),
    [
        ({}, None, 0),
        ({"device": "cpu"}, "cpu", 0),
        ({"device": "gpu"}, "cuda", 0),
        ({"device": "gpu:01"}, "cuda:1", 0),
        ({"device": "sycl:gpu:-1"}, "sycl:gpu:-1", 0),
        ({"tree_method": "gpu_hist"}, "cuda", 1),
        ({"tree_method": "gpu_hist", "gpu_id": "2", "predictor": "cpu_predictor"}, "cuda:2", 3),
        ({"gpu_id": -1, "predictor": "auto"}, None, 2),
        ({"device": "cuda:1", "predictor": "gpu_predictor"}, "cuda:1", 1),
    ],
)
def test_reading(params, device, outdated):
    found, rest, settings = read_device(params | {"eta": 1})
    assert (found, len(settings)) == (device, outdated)
    assert rest == {"eta": 1} | ({"tree_method": "hist"} if "tree_method" in params else {})


@pytest.mark.parametrize(
    "params",
    [
        *({"device": bad} for bad in ("CUDA", "cuda:", "cuda:-1", "cuda:0,1", "GPU-0abc", "", 0)),
        {"gpu_id": "first"},
        {"predictor": "fast"},
        {"device": "cpu", "tree_method": "gpu_hist"},
        {"device": "cpu", "gpu_id": 0},
        {"device": "cuda:0", "gpu_id": 1},
        {"device": "sycl", "predictor": "gpu_predictor"},
    ],
    ids=str,
)
def test_unknown_and_conflicting_settings(params):
    with pytest.raises(DeviceError, match=min(params)):
        read_device(params)


def test_the_default():
    assert [DeviceRequest(None).for_training(c) for c in (ROTATED, MIXED, PLAIN)] == [
        "cuda",
        "cuda",
        "cpu",
    ]
    assert [DeviceRequest(None).for_prediction(c) for c in (ROTATED, MIXED, [])] == [
        "cuda",
        "cpu",
        "cpu",
    ]
    assert DeviceRequest(None, data_is_on_gpu=True).for_training(PLAIN) == "cuda"
    assert DeviceRequest("cpu", data_is_on_gpu=True).for_training(ROTATED) == "cpu"


def test_dask_cudas_workers_keep_their_own_gpus():
    assert list(mapped("cuda", ROTATED).values()) == [
        ("cuda:0", h + n) for h in "ab" for n in "012"
    ]
    assert mapped("cuda:1", ROTATED) == {"1": ("cuda:0", "a1"), "4": ("cuda:0", "b1")}


def test_plain_and_mixed_clusters():
    assert mapped("cuda", PLAIN) == {"0": ("cuda:0", "a0"), "1": ("cuda:1", "a1")}
    assert mapped("cuda:1", PLAIN) == {"0": ("cuda:1", "a1")}
    assert mapped("cuda", MIXED) == {"1": ("cuda:0", "b0"), "2": ("cuda:1", "b1")}
    assert assign_devices("cpu", MIXED) == MIXED
    assert [w.name for w in assign_devices("sycl:gpu", MIXED)] == ["0", "1"]


def test_a_gpu_for_each_slurm_job_and_containers_that_share_one():
    jobs = cluster(("a", [5]), ("a", [3]))
    assert mapped("cuda", jobs) == {"0": ("cuda:0", "a5"), "1": ("cuda:0", "a3")}
    assert mapped("cuda:0", jobs) == {"1": ("cuda:0", "a3")}
    assert len(assign_devices("cuda", [jobs[0], replace(jobs[0], address="x", host="b")])) == 1


def test_one_mig_instance_a_card_and_fits_side_by_side_on_the_others():
    workers = cluster(*(("a", [part], True) for part in [(0, 0), (0, 1), (1, 0)]))
    assert [uuid for _, uuid in mapped("cuda", workers).values()] == ["a0.0", "a1.0"]

    def claimed(device, workers):
        return gpus_of(assign_devices(device, workers))

    assert not claimed("cuda", workers[:1]) & claimed("cuda", workers[1:])
    assert claimed("cuda", PLAIN[:1]) & claimed("cuda", PLAIN[1:])
    assert not claimed("cpu", PLAIN)


def test_every_way_for_three_workers_to_see_three_gpus():
    views = [view for size in range(4) for view in itertools.permutations(range(3), size)]
    for seen in itertools.product(views, repeat=3):
        ranks = assign_devices("cuda", cluster(*(("a", view) for view in seen)))
        most = max(len(set(own) - {None}) for own in itertools.product(*((*v, None) for v in seen)))
        assert len({rank.gpu.uuid for rank in ranks}) == len(ranks) == most


def test_predictions_are_spread_over_the_gpus_unless_their_data_is_on_one():
    assert [DeviceRequest(None).on(w, "cuda") for w in PLAIN] == ["cuda:0", "cuda:1", "cuda:0"]
    assert {DeviceRequest(None, data_is_on_gpu=True).on(w, "cuda") for w in PLAIN} == {"cuda:0"}
    assert [DeviceRequest(None).on(w, "cuda:1") for w in ROTATED[:3]] == [
        "cuda:1",
        "cuda:0",
        "cuda:2",
    ]
    with pytest.raises(DeviceError, match="On worker 0, there is no GPU"):
        DeviceRequest("cuda").for_prediction(MIXED)


@pytest.mark.parametrize(
    ("device", "workers", "message"),
    [
        ("cuda", MIXED[:1], "no worker has it. On worker 0, there is no GPU"),
        ("cuda:2", PLAIN, r"GPUs \[0, 1\], and not GPU 2"),
        ("cuda", cluster(("a", [0], True), ("a", [], True)), "On worker 1"),
        ("cuda", [replace(w, cuda=replace(w.cuda, has_nccl=False)) for w in PLAIN], "NCCL"),
    ],
)
def test_refusals(device, workers, message):
    with pytest.raises(DeviceError, match=message):
        check_ranks(device, workers, assign_devices(device, workers))
