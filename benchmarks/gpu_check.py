"""Every test that this machine's GPUs allow, then the trainer's speed, in one report.

It needs no network and no pretrained weights. With --cpu it takes the same path in miniature.

Usage: python -m benchmarks.gpu_check [--cpu] [--report FILE]
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata, util
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
SGLANG_VARIABLE = "HPC_RL_TEST_SGLANG_PYTHON"
# The sizes of Qwen3-0.6B.
ARCHITECTURE = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 65_536,
    "tie_word_embeddings": True,
}
MINIATURE = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
PROMPT_TOKENS = 16
COMMAND = "from hpc_rl.cli.main import main; main()"
# These use a GPU where there is one, and run without it too.
KERNEL_TESTS = "tests/lm/training/test_on_device.py"


def run(folder, *arguments):
    """Python's exit status and output, with the checkout's hpc-rl and no hub."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HPC_RL_SITE": ""}
    paths = [str(CHECKOUT), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


def describe_machine(gpus):
    packages = ("torch", "deepspeed", "transformers")
    return [
        f"- GPUs: {', '.join(gpus) or 'none used'}",
        f"- Python {platform.python_version()}, {' '.join(platform.libc_ver())}",
        f"- {', '.join(f'{name} {metadata.version(name)}' for name in packages)}",
    ]


def run_tests(on_gpu):
    if util.find_spec("sglang"):
        os.environ.setdefault(SGLANG_VARIABLE, sys.executable)
    # Where SGLang is missing its tests are skipped, and the report says so.
    os.environ.pop("HPC_RL_TEST_REQUIRE_ALL", None)
    options = ["-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "-n", 4 if on_gpu else 0]
    status, output, errors = run(
        CHECKOUT, "-m", "pytest", *options, KERNEL_TESTS, "tests/runs/test_gpu.py"
    )
    return not status, ["```", (output + errors).strip()[-20_000:], "```"]


def run_bench(length, on_gpu):
    """A step has two samples of that length."""
    job = {
        "model": "./model",
        "data": {"train": "train.jsonl", "max_prompt_tokens": PROMPT_TOKENS},
        "rollout": {
            "reward": "gsm8k",
            "group_size": 2,
            "sampling": {"max_new_tokens": length - PROMPT_TOKENS},
        },
        "trainer": {"steps": 1, "batch_size": 1},
    }
    with tempfile.TemporaryDirectory(prefix="hpc-rl-gpu-check-") as name:
        (folder := Path(name)).joinpath("model").mkdir()
        config = ARCHITECTURE | ({} if on_gpu else MINIATURE)
        (folder / "model/config.json").write_text(json.dumps(config))
        (folder / "train.jsonl").write_text('{"prompt": "1 + 1", "answer": "2"}\n')
        (folder / "job.yaml").write_text(json.dumps(job))
        flags = ["--random-weights", "--steps", 2, "--json"]
        status, output, errors = run(folder, "-c", COMMAND, "bench", "job.yaml", *flags)
    if status:
        return False, [f"- {length} tokens: FAILED", "```", errors.strip()[-5000:], "```"]
    found = json.loads(output)
    mfu = "unknown" if found["mfu"] is None else f"{found['mfu']:.1%}"
    memory = found["peak_memory"] / 2**30
    return True, [
        f"- {length} tokens: {found['tokens_per_s']:.0f} tokens/s, MFU {mfu}, {memory:.1f} GiB"
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use no GPU, and a tiny model")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    options = parser.parse_args()
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    if not (gpus or options.cpu):
        parser.error(
            f"torch {torch.__version__} sees no GPU. Run this on a GPU node, or add --cpu."
        )
    began, results = time.monotonic(), []
    lines = ["# hpc-rl's GPU check", "", *describe_machine(gpus)]

    def add(*more):
        """The report is kept whole after each part, in case a time limit ends the next."""
        print(*more, sep="\n", flush=True)
        lines.extend(more)
        options.report.write_text("\n".join(lines) + "\n")

    def add_result(has_passed, more):
        results.append(has_passed)
        add(*more)

    add("", "## Tests", "")
    add_result(*run_tests(bool(gpus)))
    add("", f"## The trainer, with {'the sizes of Qwen3-0.6B' if gpus else 'a tiny model'}", "")
    for length in (2**14, 2**16) if gpus else (2**8,):
        add_result(*run_bench(length, bool(gpus)))
    add("", f"{'PASSED' if all(results) else 'FAILED'} in {time.monotonic() - began:.0f} s.")
    print(f"The report is in {options.report}.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
