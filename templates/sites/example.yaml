# A site profile: what all jobs on one cluster share. It has the shape of a job file, and is merged
# beneath a job, so the job's own values win. A job names it as cluster.site; otherwise the profile
# is $HPC_RL_SITE, or else /etc/hpc-rl/site.yaml. `hpc-rl doctor` tries it.
#
# Paths are relative to this file, and may use ~ and $VARIABLES.

cluster:
  # For the trainer and the replicas. Any option of sbatch, spelt as sbatch spells it.
  sbatch:
    account: my-lab
    partition: gpu

  # Shell lines that run before each job's command.
  setup:
    - module load cuda

  # An empty value passes the variable on from your shell without storing it. Do so with secrets.
  env:
    NCCL_DEBUG: WARN
    HF_TOKEN:

  # The network interface for the run's traffic, where a node has several.
  # interface: ib0

  # Where runs and downloaded models go, and what a GPU holds, for the estimates at submission.
  # runs: $SCRATCH/runs
  # cache: $SCRATCH/huggingface
  # gpu_memory: 80G

# A node's own disk, for its copy of the weights. Variables are read on that node.
# weights: {scratch: $SLURM_TMPDIR}

rollout:
  # The interpreter that has SGLang, as `make install-gpu` prints it.
  # python: /shared/hpc-rl/sglang/bin/python

  # A lost replica costs only its unfinished groups, so replicas suit a preemptible partition.
  sbatch:
    partition: scavenge
    time: 4:00:00

trainer:
  sbatch:
    time: 12:00:00
