"""Decides which worker trains on which rows, with which resources, and whether that fits.

The package only computes: it makes no call to the cluster and does no I/O. In reading order:

- ``resources`` and ``devices`` give each worker its threads, memory limit and device.
- ``job`` describes the fit, and ``budget`` what it is allowed on each worker.
- ``memory`` and ``gpu_memory`` project what one worker would need.
- ``planner`` searches for a ``Plan`` that fits, dividing the rows with ``spread``.
- ``refusal`` explains a plan that does not fit. Its ``plan_or_refuse`` is the main entry point.
"""
