# Jobs run in an Enroot image, through srun's Pyxis plugin. The image must have the same release
# of hpc-rl as the login node. The run directory, the working directory and the model are mounted
# automatically.

cluster:
  container:
    runtime: pyxis
    image: /shared/images/hpc-rl.sqsh
    mounts: [/scratch]
    args: [--no-container-mount-home]

rollout:
  # A path inside the image.
  python: /opt/sglang/bin/python
