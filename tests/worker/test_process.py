from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow

from dask_boost._worker import process
from dask_boost._worker.process import limited_pools, resident

SIZE = 2**25


def test_arrows_own_pool_is_trimmed_while_a_fit_uses_another():
    own = pyarrow.default_memory_pool()
    with limited_pools(1), ThreadPoolExecutor(1) as other_thread:
        process.trim()
        buffer = pyarrow.allocate_buffer(SIZE, own)
        np.frombuffer(buffer, np.uint8).fill(1)
        full = resident()
        del buffer
        other_thread.submit(process.trim).result()
        assert full - resident() > SIZE / 2
        assert pyarrow.default_memory_pool().backend_name == "system"
    assert pyarrow.default_memory_pool().backend_name == own.backend_name
