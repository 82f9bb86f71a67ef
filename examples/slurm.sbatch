#!/bin/bash
# Holds the client and the scheduler. The workers run in jobs that slurm.py submits.
# From a clone, with dask_boost and dask-jobqueue in the active environment:
#
#     sbatch examples/slurm.sbatch TABLE TARGET RUN_DIRECTORY [--jobs 4 --cores 16 --memory 64GiB]
#
# If this job is requeued or submitted again, it opens the matrix that it has saved, and the fit
# resumes from its checkpoint. TABLE is not read again.
#SBATCH --job-name=dask-boost
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=12:00:00
#SBATCH --requeue

exec python examples/slurm.py "$@"
