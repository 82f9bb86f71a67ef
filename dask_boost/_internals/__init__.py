"""Every use of something that Dask, dask-cuda or XGBoost does not document.

Each function imports the private names that it needs, so a rename in a later version breaks only
the feature that uses it. ``tests/test_internals.py`` pins the behaviour that is relied on.
"""
