"""Stands in for CuPy's sparse matrices."""


class spmatrix:
    def __init__(self, host):
        self._host = host.asformat(type(self).__name__[:3])
        self.shape, self.dtype, self.ndim = host.shape, host.dtype, 2

    def get(self):
        return self._host.copy()

    def tocsr(self):
        return csr_matrix(self._host)

    def __getitem__(self, index):
        return type(self)(self.tocsr()._host[index])


class csr_matrix(spmatrix):
    pass


class csc_matrix(spmatrix):
    pass


class coo_matrix(spmatrix):
    pass


def hstack(blocks):
    raise NotImplementedError


vstack = hstack
