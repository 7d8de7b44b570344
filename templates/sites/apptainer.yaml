# Jobs run in an Apptainer image that has the same release of hpc-rl as the login node. The run
# directory, the working directory and the model are mounted automatically.

cluster:
  setup: [module load apptainer]
  container:
    runtime: apptainer
    image: /shared/images/hpc-rl.sif
    # rollout_image: /shared/images/hpc-rl-sglang.sif
    mounts: [/scratch]

rollout:
  # A path inside the image.
  python: /opt/sglang/bin/python
