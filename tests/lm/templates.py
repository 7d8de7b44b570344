"""Real models' chat templates, as the `trl` package ships them, on a tokenizer of single bytes."""

import re
from importlib.util import find_spec
from pathlib import Path

from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.model.chat_template import ChatTemplate
from hpc_rl.lm.model.vocabulary import Vocabulary
from tests.tiny_llama import byte_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)

# By the start of a template's name, the tokens at which its models stop. The first is `eos_token`.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>"],
}
_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"  # noqa: RUF001
)
# Qwen and others have these as tokens too, but not as special ones.
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")


def tokenizer_for(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer, stops = byte_tokenizer(), stops_of(name)
    special = sorted({*_SPECIAL.findall(source), *stops, "<|python_tag|>", "<|constrain|>"})
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": stops[0]})
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(sorted(set(_ORDINARY.findall(source))))
    tokenizer.chat_template = source
    return tokenizer


def stops_of(name):
    return next(stops for start, stops in STOPS.items() if name.startswith(start))


def vocabulary_for(name):
    tokenizer = tokenizer_for(name)
    return Vocabulary(tokenizer, frozenset(tokenizer.convert_tokens_to_ids(stops_of(name))))


def chat_for(name, parser=None, **options):
    return ChatFormat(ChatTemplate(vocabulary_for(name), options), parser)
