"""What the login node does: submit, resume, scale and stop runs, stage inputs, export weights."""
