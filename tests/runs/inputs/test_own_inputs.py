"""A run on a lab's own template and rewards, in a folder that has files of its own."""

from transformers import AutoTokenizer

TEMPLATE = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"
REWARDS = """
def compute_score(solution_str, ground_truth):
    return {"score": 2, "acc": True, "pred": f"wanted {ground_truth}"}

def first_of_group(completions, answer, **columns):
    assert answer == ["1", "1"]
    return [1, 0]

async def asks_again(engine, sample):
    sample.prompt += " Please."
    await engine.generate(sample)
    assert engine.tokenizer.decode(sample.prompt_tokens).endswith("Please.\\nA:")
    return sample
"""


def test_own_template_and_weighted_rewards_train_and_the_model_keeps_the_template(llama):
    rewards = {
        "right": "own.py:compute_score",
        "first": {"function": "own.py:first_of_group", "weight": -0.5},
    }
    trial = llama(
        data={"chat_template": "mine.jinja"},
        rollout={"reward": rewards, "workflow": "own.py:asks_again"},
    )
    (trial.folder / "own.py").write_text(REWARDS)
    (trial.folder / "mine.jinja").write_text(TEMPLATE)
    for library in ("numbers", "random", "json", "datasets", "torch", "submitit"):
        (trial.folder / f"{library}.py").write_text("raise SystemExit('a library was shadowed')")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    (trial.folder / "mine.jinja").unlink()
    trial.cli("wait", "run")
    trial.assert_completed(3)
    step = trial.lines("metrics")[0]
    assert [
        step[name] for name in ("reward", "reward/right", "reward/first", "reward/right/acc")
    ] == [1.75, 2, 0.5, 1]
    assert trial.rollouts()[0]["reward_notes"] == {"right/pred": "wanted 1"}
    assert AutoTokenizer.from_pretrained(trial.run / "final").chat_template == TEMPLATE


def test_a_named_sets_own_shaping_reaches_its_conversations(llama):
    sets = {"own": {"path": "prompts.jsonl", "system": "Be brief.", "template": "{prompt} Now."}}
    rollout = {"workflow": "tools", "tools": ["own.py:now"]}
    trial = llama(data={"train": sets}, rollout=rollout, trainer={"steps": 1})
    (trial.folder / "own.py").write_text("def now():\n    return 1")
    trial.cli("run", "job.yaml")
    system, user, _ = trial.rollouts()[0]["messages"]
    assert system["content"] == "Be brief." and user["content"].endswith(". Now.")
    assert "Say 0. Now." in trial.cli("eval", "job.yaml", "--limit", 1).stdout
