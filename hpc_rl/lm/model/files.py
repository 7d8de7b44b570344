"""The starting model, as files that the compute nodes can read without a network."""

import hashlib
import logging
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import is_listed
from hpc_rl.fs.checksums import Stamp, stamp_of
from hpc_rl.lm.model.vocabulary import Vocabulary

TEMPLATE_FILE = "chat_template.jinja"
_SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_READ = [
    *("config.json", "generation_config.json", "*.index.json", "chat_template.*", "tokenizer*"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "*_tokens*.json"),
]
# In order of preference. Many repositories have both, and other formats in folders.
_WEIGHTS = ["*.safetensors", "pytorch_model*.bin"]
_UNWANTED = ["*/*", "consolidated*"]
# The model's own code, which is fetched, run and passed on only under trust_remote_code.
CODE_FILES = "*.py"


class ModelFiles(NamedTuple):
    """A model's folder, and a fingerprint that changes if the model does."""

    folder: Path
    fingerprint: str


def fetch_model(model: str, trust_remote_code: bool = False) -> ModelFiles:
    """Find a model by its absolute folder, or by a hub name, which is downloaded unless cached."""
    is_local = Path(model).is_absolute()
    code = [CODE_FILES] if trust_remote_code else []
    folder = Path(model) if is_local else _download(model, [*_SETTINGS, *code])
    if not (folder / "config.json").is_file() or not _weights_in(folder):
        raise BadInput(
            f"model {model} is not a transformers model, with config.json and safetensors weights. "
            "Name the folder that holds those, such as a run's final/."
        )
    # The hub's cache names each folder after its revision.
    return ModelFiles(folder, _fingerprint(folder) if is_local else folder.name)


def fetch_config(model: str, trust_remote_code: bool = False) -> Path:
    """As `fetch_model`, for a model that needs no weights."""
    patterns = ["config.json", *([CODE_FILES] if trust_remote_code else [])]
    folder = Path(model) if Path(model).is_absolute() else _download_files(model, patterns)
    if not (folder / "config.json").is_file():
        raise BadInput(f"model {model} has no config.json. Name the folder that holds it.")
    return folder


def model_file_stamps(folder: Path, trust_remote_code: bool) -> dict[str, Stamp]:
    """Stamps of the files that a run reads. Notes and results beside them may change."""
    patterns = [*_READ, *_WEIGHTS, *([CODE_FILES] if trust_remote_code else [])]
    files = sorted({file for each in patterns for file in folder.glob(each) if file.is_file()})
    with ThreadPoolExecutor(16) as reading:
        return dict(zip((file.name for file in files), reading.map(stamp_of, files), strict=True))


def read_without_weights(folder: Path, trust_remote_code: bool) -> tuple[Any, Vocabulary]:
    """The config and vocabulary. It hides torch from transformers, so use another process."""
    # transformers imports torch wherever it finds it, which takes long on a login node.
    hidden = {} if trust_remote_code or "torch" in sys.modules else {"torch": None}
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in record.getMessage())
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        from transformers import AutoConfig, AutoTokenizer

        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise BadInput(
                f"The model in {folder} needs Python code of its own. If you trust its authors "
                "with your account, set trust_remote_code: true."
            ) from None
        raise BadInput(f"transformers can't read the model in {folder}: {error}") from None
    finally:
        # Other libraries, such as datasets, take that entry for torch itself.
        for name in hidden:
            del sys.modules[name]
    if not tokenizer.encode("a", add_special_tokens=False):
        raise BadInput(f"The model in {folder} has no tokenizer. Save it there too.")
    config = config.get_text_config()
    return config, Vocabulary.read(folder, config, tokenizer)


def custom_template(inputs_folder: Path) -> str | None:
    """The run's copy of `data.chat_template`."""
    file = inputs_folder / TEMPLATE_FILE
    return file.read_bytes().decode() if is_listed(file) else None


def empty_network(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    """The model on the meta device: its modules and shapes, with no weights read or made."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, trust_remote_code=trust_remote_code, **options
        )


def count_parameters(folder: Path) -> int:
    """Count from the files' headers. Pickled weights have none, so assume two bytes each."""
    from safetensors import SafetensorError, safe_open

    count = 0
    for file in sorted(folder.glob(_WEIGHTS[0])):
        try:
            with safe_open(file, "numpy") as tensors:
                names = tensors.offset_keys()
                count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{file} is damaged ({error}). Copy or download it again.") from None
    return count or sum(file.stat().st_size for file in _weights_in(folder)) // 2


def _download(name: str, other_files: list[str]) -> Path:
    for weights in _WEIGHTS:
        if _weights_in(folder := _download_files(name, [*other_files, weights])):
            break
    return folder


def _download_files(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_UNWANTED))
    except Exception as error:  # Its HTTP client's errors come through as they are.
        reason = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise BadInput(
            f'model "{name}" is not a folder, and the hub didn\'t give it: {reason}\n'
            "Check the name. For a gated or private model run `hf auth login`. "
            "Without a network, copy the model here and name its folder."
        ) from None


def _weights_in(folder: Path) -> list[Path]:
    return sorted(file for pattern in _WEIGHTS for file in folder.glob(pattern) if file.is_file())


def _fingerprint(folder: Path) -> str:
    """A hash of the config and of the weights' sizes. Reading the weights would take minutes."""
    sizes = [(file.name, file.stat().st_size) for file in _weights_in(folder)]
    return hashlib.sha256((folder / "config.json").read_bytes() + repr(sizes).encode()).hexdigest()
