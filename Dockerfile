# The image of every service in docker-compose.yml.
FROM python:3.12-slim AS base

# Dask needs the same version everywhere, and dask-cuda requires this one.
RUN pip install --no-cache-dir 'dask[complete]==2026.7.1' 'bokeh<3.10' \
    jupyterlab dask-labextension
COPY pyproject.toml README.md dask_boost_*.py /src/
COPY dask_boost /src/dask_boost
RUN pip install --no-cache-dir /src

# The browser reaches the dashboard at its published port, which the Jupyter server cannot.
COPY <<JSON /usr/local/share/jupyter/lab/settings/overrides.json
{"dask-labextension:plugin": {"defaultURL": "http://127.0.0.1:8787", "browserDashboardCheck": true}}
JSON

# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --create-home dask && install --directory --owner dask /spill /work
WORKDIR /work

FROM base AS gpu
RUN pip install --no-cache-dir 'dask-cuda[cu13]==26.10.*' 'cupy-cuda13x[ctk]'
USER dask

FROM base AS cpu
USER dask
