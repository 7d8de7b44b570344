"""TRL's GRPO, with the settings and the rows in the working directory. It notes each step's end."""

import json
import re
import time
import zlib
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

settings = json.loads(Path("settings.json").read_text())
tokenizer = AutoTokenizer.from_pretrained(settings["model"])


def correct_sum(completions, completion_ids, answer, **_):
    return [
        float(ids[-1] == tokenizer.eos_token_id and re.findall(r"[0-9]+", text)[-1:] == [label])
        for text, ids, label in zip(completions, completion_ids, answer, strict=True)
    ]


def scattered(completion_ids, **_):
    return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]


class Clock(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            with open("metrics.jsonl", "a") as file:
                print(json.dumps({"time": time.time(), **logs}), file=file)


config = GRPOConfig(
    output_dir="trained",
    seed=settings["seed"],
    max_steps=settings["steps"],
    learning_rate=settings["lr"],
    lr_scheduler_type="constant",
    loss_type="grpo",
    num_generations=settings["group_size"],
    per_device_train_batch_size=settings["batch_size"] * settings["group_size"],
    max_completion_length=settings["max_new_tokens"],
    shuffle_dataset=False,
    model_init_kwargs={"dtype": settings["precision"]},
    bf16=settings["precision"] == "bfloat16",
    activation_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = GRPOTrainer(
    settings["model"],
    reward_funcs={"correct_sum": correct_sum, "scattered": scattered}[settings["reward"]],
    args=config,
    train_dataset=Dataset.from_list(settings["rows"]),
    processing_class=tokenizer,
    callbacks=[Clock()],
)
trainer.train()
trainer.save_model("final")
