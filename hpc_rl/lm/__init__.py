"""Language models. Outside code calls `family`.

The login node runs `prepare`, `check` and `data`. A replica runs `rollout`, `agents`, `engines` and
`rewards`. The trainer runs `training`. All of them share `sample` and `model`.
"""
