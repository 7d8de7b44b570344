# A site that wants GPUs requested as --gres=gpu:TYPE:N. Jobs can still use gpus-per-node.

cluster:
  gpu_option: gres
  gpu_type: a100
  gpu_memory: 80G
  sbatch: {account: my-lab, partition: gpu}
  setup:
    - module purge
    - module load cuda
  runs: $SCRATCH/runs
  cache: $SCRATCH/huggingface

weights:
  scratch: $SLURM_TMPDIR
