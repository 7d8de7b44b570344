"""Trainer back ends: how the model is spread over the ranks, and how AdamW steps it."""

# To add one, write its folder and name its `TrainBackend` here. The first that suits a job is used.
# These are import strings, so that a login node can check a back end's keys without torch.
BACKENDS = (
    "hpc_rl.train.backends.single_device:SingleDeviceBackend",
    "hpc_rl.train.backends.deepspeed.backend:DeepSpeedBackend",
)
