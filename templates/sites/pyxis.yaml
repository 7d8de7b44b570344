# Jobs run in an Enroot image, through srun's Pyxis plugin. The image has the same release of hpc-rl
# as the login node. The run directory, the working directory and the model are mounted unasked.

cluster:
  container:
    runtime: pyxis
    image: /shared/images/hpc-rl.sqsh
    mounts: [/scratch]
    args: [--no-container-mount-home]

rollout:
  # Inside the image.
  python: /opt/sglang/bin/python
