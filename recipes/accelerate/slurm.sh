#!/bin/bash
# From the repository's root: sbatch recipes/accelerate/slurm.sh RECIPE [key=value ...]
# CONFIG names another accelerate config. output_dir must be on a file system that all nodes share.
#SBATCH --job-name=eagle3-mla
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# A pre-empted job is queued again and resumes. Five minutes before the time limit, the run saves and exits.
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -euo pipefail

# Seconds that the launcher gives the ranks to save, after a signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240

hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))

# SLURM_NODEID differs from node to node, so the inner shell expands it.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${CONFIG:-recipes/accelerate/ddp.yaml}" \
    --num_machines "$SLURM_NNODES" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "${hosts[0]}" \
    --main_process_port "${PORT:-29500}" \
    --quiet \
    train/train_eagle3_mla.py "$@"
