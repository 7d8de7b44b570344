"""What a group has made so far, so that another attempt can go on from there.

A workflow is a coroutine, and can't be saved. A rollout that has not finished is run again instead,
and each of its generations starts from the tokens that were recorded for the same prompt. That
repeats whatever else the workflow does, so it is only for those that are marked `repeatable`.
"""

import copy
from array import array
from typing import Any, NamedTuple

import msgspec
import xxhash

from hpc_rl.lm.engines.generation import SampledTokens
from hpc_rl.lm.sample import Sample, decode_group, encode_group, survives_encoding
from hpc_rl.rollout.actor import SavedWork, SaveMoment
from hpc_rl.spec.sections.rollout import Sampling


class _SavedGroup(msgspec.Struct):
    """Stored in the journal while its task is unfinished: add fields with defaults."""

    # By the rollout's index: its siblings, or its generations by the digests of their requests.
    finished: dict[int, bytes] = {}
    generations: dict[int, list[tuple[bytes, list[bytes]]]] = {}
    # The rollouts that had begun, and can't be continued.
    abandoned: list[int] = []
    # Whether these very rollouts have failed to be scored.
    has_failed: bool = False
    version: int | None = None


class _Recorded(NamedTuple):
    request: bytes
    tokens: SampledTokens


class RolloutRecord:
    """The generations of one unfinished rollout."""

    def __init__(self, earlier: list[_Recorded]) -> None:
        self.generations = list(earlier)
        # Whether the workflow has had any generation's text, and so may have acted on it.
        self.has_output = False
        self.has_failed = False
        self.continued_tokens = 0
        self._unclaimed = earlier

    def tokens_for(self, prompt: list[int], sampling: Sampling) -> SampledTokens:
        """Those of an earlier attempt's generation with the same request, or else none yet."""
        request = xxhash.xxh3_128_digest(
            array("i", prompt).tobytes() + msgspec.json.encode(sampling)
        )
        for number, recorded in enumerate(self._unclaimed):
            if recorded.request == request:
                self.continued_tokens += len(recorded.tokens)
                return self._unclaimed.pop(number).tokens
        self.generations.append(_Recorded(request, SampledTokens()))
        return self.generations[-1].tokens


class GroupProgress:
    """The `Progress` of a language job's training task."""

    def __init__(self, saved: bytes, is_repeatable: bool) -> None:
        earlier = msgspec.msgpack.decode(saved, type=_SavedGroup) if saved else _SavedGroup()
        self.finished = {index: decode_group(data) for index, data in earlier.finished.items()}
        # How many rollouts begin again although they had done something.
        self.restarted = len(earlier.abandoned)
        # That of the oldest token that was handed on.
        self.version = earlier.version
        self._encoded = earlier.finished
        # The finished ones that can be saved, as they were before any was scored.
        self._unscored = dict(self.finished)
        self._records = {
            index: RolloutRecord([_Recorded(request, SampledTokens(each)) for request, each in own])
            for index, own in earlier.generations.items()
        }
        self._is_repeatable = is_repeatable
        self._has_failed = earlier.has_failed

    @property
    def size(self) -> int:
        finished = (each.response_length for own in self._unscored.values() for each in own)
        running = (len(each.tokens) for own in self._kept("running").values() for each in own)
        return sum(finished) + sum(running)

    def record_of(self, index: int) -> RolloutRecord:
        return self._records.setdefault(index, RolloutRecord([]))

    def finish(self, index: int, siblings: list[Sample]) -> None:
        self.finished[index] = siblings
        if all(map(survives_encoding, siblings)):
            self._unscored[index] = list(map(copy.copy, siblings))
            del self._records[index]

    def save(self, moment: SaveMoment) -> SavedWork:
        # If every rollout has finished, scoring them has failed. That may well be a passing fault,
        # but after a second failure they are likely to be its cause.
        is_unscorable = (
            moment in ("failed", "timed out") and self._records.keys() <= self.finished.keys()
        )
        if is_unscorable and self._has_failed:
            return SavedWork(b"", 0)
        kept = self._kept(moment)
        abandoned = [
            n for n, record in self._records.items() if record.has_output and n not in kept
        ]
        versions = [min(each.tokens.versions) for own in kept.values() for each in own]
        samples = [each for siblings in self._unscored.values() for each in siblings]
        versions += [version for each in samples if (version := each.version) is not None]
        if not versions:
            return SavedWork(b"", 0)
        for index in self._unscored.keys() - self._encoded.keys():
            self._encoded[index] = encode_group(self._unscored[index])
        generations: dict[int, Any] = {
            index: [(each.request, each.tokens.saved()) for each in own]
            for index, own in kept.items()
        }
        has_failed = self._has_failed or is_unscorable
        group = _SavedGroup(self._encoded, generations, abandoned, has_failed, min(versions))
        is_single_use = bool(generations) and not self._is_repeatable
        return SavedWork(msgspec.msgpack.encode(group), min(versions), is_single_use)

    def _kept(self, moment: SaveMoment) -> dict[int, list[_Recorded]]:
        """Any other workflow is continued only if it is known to have stopped before it could act.

        What led to a failure is not kept, or the next attempt would fail in the same way.
        """

        def is_kept(record: RolloutRecord) -> bool:
            if record.has_failed or moment == "timed out":
                return False
            return self._is_repeatable or (moment != "running" and not record.has_output)

        records = ((n, each) for n, each in self._records.items() if is_kept(each))
        kept = {n: [each for each in record.generations if each.tokens] for n, record in records}
        return {index: own for index, own in kept.items() if own}
