"""Trains on every GPU of this machine, and predicts both there and on its CPUs."""

import dask.array as da
from dask_cuda import LocalCUDACluster
from distributed import Client

import dask_boost


def main():
    X = da.random.default_rng(0).random((200_000, 20), dtype="float32", chunks=(50_000, -1))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    with (
        LocalCUDACluster(host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        dtrain = dask_boost.DaskQuantileDMatrix(client, X, y)
        out = dask_boost.train(client, {"device": "cuda"}, dtrain, 20)
        print(out["report"])
        on_gpus, on_cpus = (dask_boost.predict(client, out, X, device=d) for d in ("cuda", "cpu"))
        print(f"The predictions differ by at most {abs(on_gpus - on_cpus).max().compute():.2g}")


if __name__ == "__main__":
    main()
