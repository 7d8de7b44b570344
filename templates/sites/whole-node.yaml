# A site that allocates whole nodes of 4 GPUs, and refuses requests for memory.

cluster:
  # Each array task runs as many replicas as fit on its GPUs.
  replicas_per_node: fill
  drop_options: [mem, mem-per-cpu, mem-per-gpu]
  sbatch: {account: my-project, exclusive: true, gpus-per-node: 4}
  interface: hsn0
  runs: $SCRATCH/runs
  cache: $SCRATCH/huggingface

weights:
  scratch: /dev/shm
