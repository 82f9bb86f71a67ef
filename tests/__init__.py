import os

# pydata/sparse would compile for half a minute in each process, to convert a few thousand values.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
