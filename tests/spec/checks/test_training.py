import pytest

from hpc_rl.errors import BadInput

SERVERS = "rollout: {reward: gsm8k, backend: sglang, servers: ['http://127.0.0.1:1']}\n"
LANGUAGE = "model: org/model\ndata: {train: org/data}\n"


def language(trainer="", rest="rollout: {reward: gsm8k}\n"):
    return f"{LANGUAGE}trainer: {{steps: 1, {trainer}}}\n{rest}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (language(rest=SERVERS + "weights: {via: broadcast}"), "can't be broadcast.*servers"),
        ("env: {id: CartPole-v1}\ntrainer: {steps: 1}\nweights: {via: broadcast}", "control job"),
        (language() + "weights: {bucket_size: 512}", "at least 64K"),
        (language() + "weights: {timeout: 0}", "must be above 0"),
        (language("offload: all, zero: 2"), "needs trainer.zero: 3"),
        (
            language("zero: 3, deepspeed: {zero_optimization: {stage: 3}}"),
            "trainer.zero decides it",
        ),
        (language("deepspeed: {optimizer: {type: Adam}}"), "Take optimizer out"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_fix(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(base=text)


def test_deepspeeds_own_settings_keep_their_types(read):
    job = read(
        base=language(
            "zero: 3, deepspeed: {zero_optimization: {sub_group_size: 1e8, overlap_comm: true}}"
        )
    )
    assert job.trainer.deepspeed == {
        "zero_optimization": {"sub_group_size": 1e8, "overlap_comm": True}
    }
