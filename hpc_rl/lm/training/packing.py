"""Laying a minibatch's samples out in micro-batches.

Every trained token is in exactly one micro-batch. A micro-batch feeds the model at most `budget`
tokens, padding included, unless it holds a single sample that is longer than that.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hpc_rl.lm.sample import Sample

# In place of the experts of a token for which the engine recorded none.
UNRECORDED = -1
# Only this many of the emptiest rows are kept open, or packing would take quadratic time.
_OPEN_ROWS = 64
# A sample that shares less than this part of its tokens may go wherever it fills a row best.
_WORTH_SHARING = 1 / 8


@dataclass(frozen=True, eq=False)
class Example:
    """A sample as the trainer needs it."""

    # Its `group_index` and `rollout_id`.
    rollout: tuple[int, int]
    prompt: tuple[int, ...]
    # The part of the response that the model is fed: all before its last trained token.
    response: list[int]
    # One entry for each trained token. An offset is its place in the response.
    offsets: list[int]
    targets: list[int]
    logprobs: list[float]
    versions: list[int]
    temperatures: list[float]
    # The size of each trained token's kept set, which is 0 if it has none, and the sets end to end.
    kept_sizes: np.ndarray | None = None
    kept_ids: np.ndarray | None = None
    # The recorded routing: [length, layers, experts a token].
    experts: np.ndarray | None = None
    # The sample's `token_data`, for its trained tokens.
    data: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @cached_property
    def feed(self) -> np.ndarray:
        """[length, 1 + experts]: each token and its experts. Equal prefixes are computed once."""
        tokens = np.array([*self.prompt, *self.response], np.int32)[:, None]
        if self.experts is None:
            return tokens
        return np.hstack([tokens, self.experts.reshape(self.length, -1)])


# A number for each trained token of each example, on the host.
PerToken = dict[Example, Tensor]


class TokenData(Mapping[str, Tensor]):
    """The `token_data` of some examples, end to end. A name is joined when it is asked for."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self._examples = [each for each in examples if each.targets]
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        joined = np.concatenate([np.empty(0, np.float32), *(e.data[name] for e in self._examples)])
        return torch.from_numpy(joined).to(self._device)

    def __iter__(self) -> Iterator[str]:
        names = self._examples[0].data if self._examples else ()
        return (name for name in names if all(name in each.data for each in self._examples))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one micro-batch, and the positions that predict its trained tokens."""

    examples: list[Example]
    # [rows, length]. Rows are padded on the right, which a causal model never looks at.
    tokens: Tensor
    # Where each token of each example stands in the flattened `tokens`.
    places: list[np.ndarray]
    # The next two are [length], and only for a packed row. Each token's place in its sample:
    positions: Tensor | None = None
    # Token `k` is seen by the tokens from `k` up to, but without, `seen_until[k]`.
    seen_until: Tensor | None = None

    @property
    def sizes(self) -> list[int]:
        """How many trained tokens each example has."""
        return [len(example.targets) for example in self.examples]

    @property
    def predictors(self) -> Tensor:
        """Where each trained token is predicted in the flattened `tokens`, example by example."""
        chosen = [
            places[len(example.prompt) - 1 :][example.offsets]
            for example, places in zip(self.examples, self.places, strict=True)
        ]
        return torch.from_numpy(np.concatenate(chosen))

    @property
    def context_lengths(self) -> np.ndarray:
        """For each token that is fed, how many tokens it follows from, with itself."""
        if self.positions is not None:
            return np.asarray(self.positions + 1)
        return np.concatenate([np.arange(each.length) + 1 for each in self.examples])

    def experts(self) -> Tensor | None:
        """The recorded routing of the flattened `tokens`: [tokens, layers, experts a token]."""
        recorded = [each.experts for each in self.examples if each.experts is not None]
        if not recorded:
            return None
        table = np.full((self.tokens.numel(), *recorded[0].shape[1:]), UNRECORDED, np.int32)
        for example, places in zip(self.examples, self.places, strict=True):
            if example.experts is not None:
                table[places] = example.experts
        return torch.from_numpy(table)


def example_of(sample: Sample, temperature: float = 1.0) -> Example | None:
    """None if the sample has nothing to train. `temperature` is for tokens that record none."""
    offsets = [offset for offset, trained in enumerate(sample.loss_mask) if trained]
    if sample.removed or not offsets:
        return None
    assert sample.group_index is not None and sample.rollout_id is not None
    response, temperatures = sample.response_tokens, sample.aligned_temperatures()
    kept_sizes = kept_ids = experts = None
    if sample.kept_ids is not None and sample.kept_offsets is not None:
        sizes, is_trained = np.diff(sample.kept_offsets), np.array(sample.loss_mask, bool)
        kept_sizes, kept_ids = sizes[is_trained], sample.kept_ids[is_trained.repeat(sizes)]
    if sample.routed_experts is not None:
        # Their order means nothing, and must not keep prompts from being shared.
        experts = np.sort(sample.routed_experts[: len(sample.prompt_tokens) + offsets[-1]])
    return Example(
        rollout=(sample.group_index, sample.rollout_id),
        prompt=tuple(sample.prompt_tokens),
        response=response[: offsets[-1]],
        offsets=offsets,
        targets=[response[offset] for offset in offsets],
        logprobs=[sample.logprobs[offset] for offset in offsets],
        versions=[sample.versions[offset] for offset in offsets],
        temperatures=[temperatures[offset] or temperature for offset in offsets],
        kept_sizes=kept_sizes,
        kept_ids=kept_ids,
        experts=experts,
        data={name: np.asarray(each, "f4")[offsets] for name, each in sample.token_data.items()},
    )


def pack_rows(examples: Sequence[Example], budget: int) -> list[TokenLayout]:
    """One row a micro-batch: a prefix tree, which holds each shared prefix once.

    That may be a prompt, a system message, the turns before a fork, or a response's first words.
    The longest row comes first: ranks make their passes together, and each waits for the slowest.
    """
    rows: list[_PrefixTree] = []
    open_rows: list[_PrefixTree] = []
    for tree in sorted(_trees_by_group(examples, budget), key=lambda tree: -tree.size):
        sizes = {row: size for row in open_rows if (size := row.size_with(tree)) <= budget}
        if sizes:
            max(sizes, key=sizes.__getitem__).extend(tree)
        else:
            rows.append(tree)
            open_rows = sorted([*open_rows, tree], key=lambda row: row.size)[:_OPEN_ROWS]
    layouts = (_packed_row(_in_order(row.examples)) for row in rows)
    return sorted(layouts, key=lambda layout: -layout.tokens.numel())


def pad_rows(examples: Sequence[Example], budget: int) -> list[TokenLayout]:
    """One row a sample, with samples of similar length together. Any causal model takes this."""
    batches: list[list[Example]] = []
    for example in sorted(examples, key=lambda each: each.length, reverse=True):
        if not batches or (len(batches[-1]) + 1) * batches[-1][0].length > budget:
            batches.append([])
        batches[-1].append(example)
    return [_padded_rows(batch) for batch in batches]


@dataclass(eq=False)
class _PrefixTree:
    examples: list[Example]
    # An upper bound on its tokens.
    size: int

    def size_with(self, other: "_PrefixTree") -> int:
        return self.size + other.size - _common_prefix(self.examples[-1], other.examples[0])

    def extend(self, other: "_PrefixTree") -> None:
        self.size = self.size_with(other)
        self.examples += other.examples


def _trees_by_group(examples: Sequence[Example], budget: int) -> list[_PrefixTree]:
    """Each group's examples that share much, in as few trees as the budget allows."""
    trees: list[_PrefixTree] = []
    last_of_group: dict[int, _PrefixTree] = {}
    for example in _in_order(examples):
        own, last = _PrefixTree([example], example.length), last_of_group.get(example.rollout[0])
        if last and last.size_with(own) <= min(budget, last.size + (1 - _WORTH_SHARING) * own.size):
            last.extend(own)
        else:
            trees.append(own)
            last_of_group[example.rollout[0]] = own
    return trees


def _in_order(examples: Sequence[Example]) -> list[Example]:
    """Sorted so that each shares its longest prefix with the one just before it."""
    return sorted(examples, key=lambda example: example.feed.tobytes())


def _common_prefix(one: Example, other: Example) -> int:
    """The length of their common prefix."""
    length = min(one.length, other.length)
    if one.feed.shape[1] != other.feed.shape[1]:
        return 0
    differs = (one.feed[:length] != other.feed[:length]).any(axis=1)
    return int(differs.argmax()) if differs.any() else length


def _packed_row(examples: list[Example]) -> TokenLayout:
    """Lays the tree out depth first, so the tokens that see a token follow it without a gap."""
    size = examples[0].length
    places = [np.arange(size)]
    for before, example in pairwise(examples):
        shared = _common_prefix(before, example)
        added = size + np.arange(example.length - shared)
        places.append(np.concatenate([places[-1][:shared], added]))
        size += len(added)
    tokens, positions, seen_until = np.zeros((3, size), np.int64)
    for example, own in zip(examples, places, strict=True):
        tokens[own], positions[own] = example.feed[:, 0], np.arange(len(own))
        seen_until[own] = np.maximum(seen_until[own], own[-1] + 1)
    return TokenLayout(
        examples=examples,
        tokens=torch.from_numpy(tokens)[None],
        places=places,
        positions=torch.from_numpy(positions),
        seen_until=torch.from_numpy(seen_until),
    )


def _padded_rows(examples: list[Example]) -> TokenLayout:
    width = max(example.length for example in examples)
    rows = [[*each.prompt, *each.response, *[0] * (width - each.length)] for each in examples]
    places = [row * width + np.arange(each.length) for row, each in enumerate(examples)]
    return TokenLayout(examples, torch.tensor(rows), places)
