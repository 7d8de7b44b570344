import sys

from hpc_rl.cluster.job_env import PLACEMENT_VARIABLE
from hpc_rl.doctor.probe import NodeProbe
from hpc_rl.spec.job import WeightsSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from tests.rundir.builders import make_run


def test_the_doctor_finds_two_releases_of_nccl_before_a_broadcast_would(tmp_path, monkeypatch):
    monkeypatch.setenv(PLACEMENT_VARIABLE, '["1", "1.0"]')
    for name, release in {"trainer": "2.27.5", "engine": "2.28.9"}.items():
        (package := tmp_path / name / "nccl.dist-info").mkdir(parents=True)
        (package / "METADATA").write_text(f"Name: nvidia-nccl-cu13\nVersion: {release}\n")
        (tmp_path / name / "sglang.py").touch()
        (python := tmp_path / name / "python").write_text(
            f'#!/bin/sh\nPYTHONPATH={tmp_path / name} exec {sys.executable} -S "$@"'
        )
        python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "trainer/python"))
    sections = {
        "rollout": RolloutSettings(python=str(python)),
        "weights": WeightsSettings(via="broadcast"),
    }
    *_, finding = NodeProbe(make_run(tmp_path / "run", **sections), ["rollout"]).checks()[
        "engine"
    ]()
    assert finding.verdict == "fault" and "--no-deps nvidia-nccl-cu13==2.28.9" in finding.fix
