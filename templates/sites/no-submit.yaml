# A site whose compute nodes can't call sbatch. Spare jobs are queued behind each job instead.
# `hpc-rl wait`, or `hpc-rl resume --if-interrupted` from cron, queues more as they are used up.

cluster:
  jobs_may_submit: false
  spares: 5
