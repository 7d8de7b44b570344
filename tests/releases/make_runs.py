"""Has the installed hpc-rl write small runs, each stopped between checkpoints, and packs them.

Run it once for each release, with that release first on PYTHONPATH, and never again:

    python -m tests.releases.make_runs tests/releases/VERSION.tar.xz
"""

import shutil
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from tests.runs.trial import CARTPOLE, Trial, language, merged
from tests.tiny_llama import byte_tokenizer

# A run's state holds absolute paths. They all begin with this, which the tests replace.
ROOT = Path("/tmp/hpc-rl-release")
STEPS, STOPPED_AT = 6, 3
_COMMON = {"trainer": {"steps": STEPS}, "checkpoint": {"every": 2}, "eval": {"every": 2}}
_LANGUAGE = merged(language(ROOT / "model"), {"data": {"eval": "prompts.jsonl"}})
JOBS = {
    "language": merged(_LANGUAGE, {"rollout": {"sampling": {"top_p": 0.5, "temperature": 0.7}}}),
    "lora": merged(_LANGUAGE, {"trainer": {"lora": {"rank": 2}}}),
    "control": merged(CARTPOLE, {"modules": {"default": {"hidden": [8]}}}),
}
# Any start makes these again, and logs show the paths of the machine.
_LEFT_OUT = ("__pycache__", "reserve", "secret", "terminal", "rewarded.jsonl")


def save_model(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = byte_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_run(name):
    with closing(Trial(ROOT / name, merged(JOBS[name], _COMMON))) as trial:
        trial.pace(f"hold-{STOPPED_AT}")
        trial.follow()
        trial.until(lambda: trial.step == STOPPED_AT and trial.events("checkpoint"))
        trial.kill_everything()
        trial.pace(None)
        # The control run stays as a power cut leaves it.
        if name != "control":
            trial.cli("cancel", "run")


def anonymous(member):
    path = Path(member.name)
    if path.name in _LEFT_OUT or ("logs" in path.parts and not member.isdir()):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(archive):
    for name in ("model", *JOBS):
        shutil.rmtree(ROOT / name, ignore_errors=True)
    save_model(ROOT / "model")
    for name in JOBS:
        write_run(name)
    with tarfile.open(archive, "w:xz") as packed:
        for name in ("model", *JOBS):
            packed.add(ROOT / name, name, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
