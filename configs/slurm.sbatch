#!/usr/bin/env bash
# Usage: sbatch configs/slurm.sbatch CONFIG [options of nwm train]
# Two minutes before its time is up, the run saves and the job is queued again.
#SBATCH --job-name=nwm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun nwm train "$@"
status=$?
# 128 + SIGUSR1
if [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
