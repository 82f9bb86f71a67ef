"""The errors dask_boost raises."""


class DaskBoostError(Exception):
    """Base of all our errors. Raised as itself when the cluster is set up wrongly."""


class DataError(DaskBoostError, ValueError):
    """The data cannot be used as it is."""


class DeviceError(DaskBoostError, ValueError):
    """The device that was asked for cannot be used."""


class BudgetError(MemoryError, DaskBoostError):
    """The job does not fit in the workers' memory or on their disks."""


class TrainingError(DaskBoostError, RuntimeError):
    """The cluster failed during a fit."""
