# Jobs run in an Apptainer image that has the same release of hpc-rl as the login node. The run
# directory, the working directory and the model are mounted without being listed.

cluster:
  setup: [module load apptainer]
  container:
    runtime: apptainer
    image: /shared/images/hpc-rl.sif
    # rollout_image: /shared/images/hpc-rl-sglang.sif
    mounts: [/scratch]

rollout:
  # Inside the image.
  python: /opt/sglang/bin/python
