import pytest

from hpc_rl.spec.defaults import PRESETS
from hpc_rl.spec.overrides import differences, dump_job, override
from hpc_rl.spec.sections.trainer import LoraSettings

CONTROL = "env: {id: CartPole-v1}\ntrainer:\n  steps: 3\n"


def test_a_preset_lies_beneath_the_file_and_the_overrides(read):
    job = read("  algorithm: dapo\n  clip: 0.1", "trainer.average=rollout")
    assert job.trainer.clip_range == (0.9, 1.28)
    assert (job.trainer.average, job.rollout.filter) == ("rollout", "mixed_rewards")
    assert read("", "trainer.algorithm=dapo", "rollout.filter=null").rollout.filter is None


@pytest.mark.parametrize("name", PRESETS)
def test_a_runs_own_job_file_holds_the_same_algorithm(read, name):
    teacher = ["serve.big.model=org/big", "trainer.teacher=big"] * (name == "distill")
    job = read("  lr_schedule: linear", f"trainer.algorithm={name}", *teacher)
    assert read(base=dump_job(job)) == job


def test_a_loaded_job_takes_another_preset_and_keeps_what_was_set(read):
    own = ["trainer.lr=3e-4", "trainer.average=constant"]
    dapo = override(read("", *own), ["trainer.algorithm=dapo"])
    assert dapo == read("", "trainer.algorithm=dapo", *own)
    assert (dapo.rollout.filter, dapo.trainer.average) == ("mixed_rewards", "constant")
    assert override(dapo, ["trainer.algorithm=grpo"]) == read("", *own)


def test_an_empty_section_turns_lora_on(read):
    assert read().trainer.lora is None
    assert (
        read("  lora: {}").trainer.lora
        == read("", "trainer.lora.rank=16").trainer.lora
        == LoraSettings()
    )


def test_lora_has_a_higher_default_rate(read):
    jobs = read(), read("  lora: {}"), read("  lora: {}\n  lr: 1e-6")
    assert [job.trainer.lr for job in jobs] == [1e-6, 1e-5, 1e-6]


def test_a_control_job_takes_only_ppo_and_its_own_defaults(read, refusal):
    trainer = read("  lr_schedule: cosine", base=CONTROL).trainer
    assert (trainer.passes, trainer.gamma, trainer.decay_until) == (8, 0.99, 3)
    assert "Use ppo" in refusal("  algorithm: gspo", base=CONTROL)
    assert "no meaning in a control job" in refusal("  kl_weight: 0.1", base=CONTROL)


def test_lengthening_a_run_leaves_its_schedule_as_it_was(read):
    job = read("  lr_schedule: cosine")
    longer = override(job, ["trainer.steps=9"])
    assert longer.trainer.decay_until == 3
    assert differences(job, longer) == ["trainer.steps"]


def test_a_decay_needs_an_end_that_lies_after_the_warmup(refusal):
    assert "below the end of the decay" in refusal("  lr_schedule: linear\n  warmup_steps: 3")
    in_epochs = refusal("  lr_schedule: linear\n  epochs: 2", "trainer.steps=null")
    assert "Set trainer.decay_until" in in_epochs
