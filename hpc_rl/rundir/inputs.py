"""What a run needs from outside, fetched and checked once, at submission."""

from pathlib import Path

from msgspec import Struct

from hpc_rl.errors import BadInput
from hpc_rl.fs.stamps import Stamp, is_unchanged


class Inputs(Struct, frozen=True, kw_only=True):
    """Stored in the run's state: add fields with defaults."""

    # The folder in the run directory where the family put its files.
    folder: str
    # How many tasks make one pass over the data. None where tasks need no data.
    train_items: int | None = None
    # How many tasks make one evaluation. 0 where there is nothing to evaluate on.
    eval_items: int = 0
    # How many of the training rows each data set has, in order.
    train_sizes: list[int] = []
    # The starting model's folder.
    model: str | None = None
    # A checksum or revision for each source, by its job key, so that a change is noticed.
    fingerprints: dict[str, str] = {}
    # Of the model's files, by name. They are too large to copy.
    model_files: dict[str, Stamp] = {}

    def check_model(self) -> None:
        """Raises BadInput unless the model's folder still holds what the run began with."""
        if not self.model:
            return
        folder, ending = Path(self.model), "Put back what the run began with, then resume it."
        try:
            names = {file.name for file in folder.iterdir()}
            changed = [
                n for n, old in self.model_files.items() if not is_unchanged(folder / n, old)
            ]
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
            raise BadInput(
                f"The run's model in {folder} can't be read ({reason}). {ending}"
            ) from None
        # transformers would prefer a new model.safetensors to the shards that it began with.
        added = [name for name in names - self.model_files.keys() if name.endswith(".safetensors")]
        if self.model_files and (changed := changed + added):
            raise BadInput(f"The run's model in {folder} has changed, in {min(changed)}. {ending}")
