"""What a control job trains: a module, or a set of them by name. They need no trainer."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.distributions import Normal

from hpc_rl.control.description import (
    FORBIDDEN_LOGIT,
    WEIGHTS_FILE,
    Description,
    damaged,
    modules_in,
    read_description,
    read_file,
    require_tensors,
)
from hpc_rl.control.moments import Moments
from hpc_rl.control.networks import build_network
from hpc_rl.control.spaces import Amounts, Array, Choices, Observation
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import write_whole
from hpc_rl.spec import paths
from hpc_rl.spec.control import Shape, check_module_name

if TYPE_CHECKING:
    from gymnasium import Space


class Judgement(NamedTuple):
    """Every shape is [batch]."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor


class ActorCritic(nn.Module):
    """A network, with the statistics that normalise what it observes and what it earns."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description
        spaces = description.spaces
        self.network = build_network(description)
        continuous = isinstance(spaces.actions, Amounts)
        self.log_std = nn.Parameter(torch.zeros(spaces.actions.outputs)) if continuous else None
        self.seen = Moments([not part.binary for part in spaces.vector for _ in range(part.size)])
        self.earned = Moments([True])
        # Dropout or batch statistics would make the trainer's policy differ from the replicas'.
        self.eval()

    @classmethod
    def build(
        cls, observation_space: "Space[Any]", action_space: "Space[Any]", **settings: Any
    ) -> Self:
        """A fresh one. `settings` are those of a module in a job file, such as `hidden`."""
        from hpc_rl.control.gymnasium_spaces import spaces_of

        try:
            if network := settings.get("network"):
                settings["network"] = paths.import_string(str(network), Path.cwd())
            shape = msgspec.convert(settings, Shape)
        except (msgspec.ValidationError, ValueError) as error:
            known = ", ".join(Shape.__struct_fields__)
            raise BadInput(f"Can't build the module: {error}. It takes {known}.") from None
        return cls(Description(spaces=spaces_of(observation_space, action_space), shape=shape))

    @classmethod
    def load(cls, folder: str | os.PathLike[str], network: str | None = None) -> Self:
        """`network` is the import string of the module's own class, if that has moved."""
        module = cls(read_description(Path(folder)).with_network(network))
        module.take_weights(Path(folder))
        return module

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.description.save(Path(folder))
        tensors = {name: stored(each).cpu() for name, each in self.state_dict().items()}
        write_whole(Path(folder, WEIGHTS_FILE), save(tensors))

    def take_weights(self, folder: Path) -> None:
        try:
            tensors = load(read_file(folder, WEIGHTS_FILE))
        except SafetensorError as error:
            raise damaged(folder / WEIGHTS_FILE, error) from None
        wanted = {name: each.shape for name, each in self.state_dict().items()}
        require_tensors(folder, {name: each.shape for name, each in tensors.items()}, wanted)
        self.load_state_dict(tensors)

    def forward(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The policy's outputs, before any mask, and the values."""
        count = len(batch[0])
        dtype = next((each.dtype for each in self.parameters()), torch.float32)
        # A rank with no steps must still reach every parameter, and not all networks take no rows.
        vector, *images = batch if count else (each.new_zeros(1, *each.shape[1:]) for each in batch)
        if self.description.shape.normalize_observations:
            vector = self.seen.standardised(vector)
        images = [each / 255 if each.dtype == torch.uint8 else each for each in images]
        outputs, values = self.network(vector.to(dtype), [each.to(dtype) for each in images])
        outputs, values = outputs.float(), values.float().reshape(len(vector))
        return (outputs, values) if count else (outputs[:0], values[:0])

    def judge(self, batch: Sequence[Tensor], actions: Tensor) -> Judgement:
        """Each action's log-probability, and the entropy and the value where it was taken."""
        spaces = self.description.spaces
        outputs, values = self(batch)
        if not isinstance(spaces.actions, Choices):
            assert self.log_std is not None
            normal = Normal(outputs, self.log_std.float().exp(), validate_args=False)
            return Judgement(normal.log_prob(actions).sum(-1), normal.entropy().sum(-1), values)
        if mask := spaces.mask:
            outputs = outputs.masked_fill(batch[0][:, mask] == 0, FORBIDDEN_LOGIT)
        sizes = spaces.actions.sizes
        if len(sizes) == 1:
            table = outputs.log_softmax(-1)
        else:
            table = torch.cat([part.log_softmax(-1) for part in outputs.split(sizes, -1)], -1)
            actions = actions + actions.new_tensor([0, *sizes[:-1]]).cumsum(0)
        return Judgement(table.gather(-1, actions).sum(-1), -(table.exp() * table).sum(-1), values)

    def for_acting(self) -> Self:
        return self.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.no_grad()
    def outputs(self, batch: Observation) -> Array:
        outputs: Tensor = self([self.tensor(each) for each in batch])[0]
        return outputs.numpy(force=True)

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.seen.count.device)


class ModuleSet(dict[str, ActorCritic]):
    """Saved as a run's `final/` is: one folder for each module."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        if not (names := modules_in(Path(folder))):
            raise BadInput(
                f"{folder} holds no folders of saved modules. Name one such as RUN/final."
            )
        return cls({name: ActorCritic.load(Path(folder, name)) for name in names})

    def save(self, folder: str | os.PathLike[str]) -> None:
        for name in self:
            check_module_name(name)
        for name, module in self.items():
            module.save(Path(folder, name))


def stored(tensor: Tensor) -> Tensor:
    """A copy, since tensors may share memory, and not in bfloat16, which numpy can't read."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to(dtype, copy=True).contiguous()
