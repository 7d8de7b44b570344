# A site profile holds the settings that all jobs on one cluster share. It has the same format as a
# job file, and a job's own values override it. A job uses the profile that cluster.site names, or
# else $HPC_RL_SITE, or else /etc/hpc-rl/site.yaml. `hpc-rl doctor` tests it.
#
# Paths are relative to this file, and may use ~ and $VARIABLES.

cluster:
  # For the trainer and the replicas. Any sbatch option works, under its usual name.
  sbatch:
    account: my-lab
    partition: gpu

  # Shell commands that run at the start of each job.
  setup:
    - module load cuda

  # An empty value passes the variable on from your shell without storing it. Use that for secrets.
  env:
    NCCL_DEBUG: WARN
    HF_TOKEN:

  # The network interface for the run's traffic, if nodes have several.
  # interface: ib0

  # Where runs and downloaded models go, and a GPU's memory, for the estimates at submission.
  # runs: $SCRATCH/runs
  # cache: $SCRATCH/huggingface
  # gpu_memory: 80G

# A node's local disk, for its copy of the weights. Variables are expanded on that node.
# weights: {scratch: $SLURM_TMPDIR}

rollout:
  # The interpreter that has SGLang, as `make install-gpu` prints it.
  # python: /shared/hpc-rl/sglang/bin/python

  # Losing a replica costs only its unfinished rollouts, so a preemptible partition is fine.
  sbatch:
    partition: scavenge
    time: 4:00:00

trainer:
  sbatch:
    time: 12:00:00
