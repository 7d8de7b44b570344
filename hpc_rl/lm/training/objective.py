"""The training objective of a language job: its models, its losses and its export."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpc_rl.algorithms.losses import Actions, kl_estimates, policy_loss
from hpc_rl.errors import BadInput
from hpc_rl.lm.model.files import TEMPLATE_FILE
from hpc_rl.lm.model.lora_merge import locate_weights
from hpc_rl.lm.model.memory import ModelSize, plan_memory, row_budget
from hpc_rl.lm.model.probe import probe_tokens
from hpc_rl.lm.model.shape import check_expert_parallel, check_sequence_parallel
from hpc_rl.lm.sample import NO_VERSION, TEACHER_LOGPROBS, decode_group
from hpc_rl.lm.training.advantages import AdvantageEstimator
from hpc_rl.lm.training.attention import share_attention, skip_hidden_blocks, takes_packed_rows
from hpc_rl.lm.training.critic import Critic, critic_advantages
from hpc_rl.lm.training.flops import FlopCounter
from hpc_rl.lm.training.hf_export import (
    INSEPARABLE_LAYERS,
    TensorRecipe,
    export_files,
    export_pieces,
    tensor_recipes,
)
from hpc_rl.lm.training.logprobs import LogprobScorer
from hpc_rl.lm.training.minibatches import (
    MicroBatch,
    Precomputed,
    entropy_sample,
    flat_examples,
    weighted_minibatches,
)
from hpc_rl.lm.training.networks import checkpoint_layers, gpu_memory, load_network, make_trainable
from hpc_rl.lm.training.packing import (
    Example,
    PerToken,
    TokenData,
    TokenLayout,
    pack_rows,
    pad_rows,
)
from hpc_rl.rundir.journal.records import LogprobProbe
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Mean, Stats
from hpc_rl.train.objective import (
    Attention,
    Objective,
    RankBatch,
    SuspectSample,
    UpdatePlan,
)
from hpc_rl.train.ranks import Ranks
from hpc_rl.train.speed import Work
from hpc_rl.weights.export import UNSHARDED, Export, Sharding

log = logging.getLogger(__name__)

Measure = Callable[[TokenLayout], Tensor]


class LanguageObjective(Objective[MicroBatch]):
    """The policy, with its reference model and critic if it has them, and their loss."""

    def __init__(
        self,
        model: Path,
        settings: TrainerSettings,
        sampling: Sampling,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        sharding: Sharding = UNSHARDED,
        random_weights: bool = False,
    ) -> None:
        """`chat_template` is the user's own, which replaces the model's in exports."""
        self._own_files = {TEMPLATE_FILE: chat_template.encode()} if chat_template else {}
        load = partial(load_network, model, settings, trust_remote_code, sharding, random_weights)
        network = load()
        parameters = sum(sharding.whole_shape(each).numel() for each in network.parameters())
        adapter = make_trainable(network, settings)
        super().__init__({"policy": network})
        self._learn_with(settings, sampling)
        self._adapter = adapter
        self._model = model
        self._trusts_code = trust_remote_code
        self._sharding = sharding
        self._size = ModelSize.of(network.config.to_dict(), parameters)
        self._may_start_checkpointing = settings.activation_checkpointing == "auto"
        self._scorer = self._reference_scorer = LogprobScorer(network, sharding)
        # The ranks that share each row.
        self._sequence = Ranks()
        # The policy's tensors, if a back end has since replaced some.
        self._original_tensors: dict[str, TensorRecipe] = {}
        self._bodies = [network.base_model]
        if settings.kl_weight and not adapter:
            self.reference = load().requires_grad_(False)
            # A checkpoint must load whether or not its run had a reference then.
            for module in self.reference.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    module.register_buffer(name, buffer, persistent=False)
            self._reference_scorer = LogprobScorer(self.reference, sharding)
            self._bodies.append(self.reference.base_model)
        self._flops = {
            "policy": FlopCounter(network.base_model, network.get_output_embeddings(), sharding)
        }
        if settings.advantage == "gae":
            make_trainable(second := load(), settings)
            critic = Critic(second)
            self.policy["critic"] = critic
            self._bodies.append(critic.body)
            self._flops["critic"] = FlopCounter(critic.body, critic.head, sharding)
        self._lay_out = pad_rows
        if settings.share_prompts and takes_packed_rows(network):
            self._lay_out = pack_rows
            for each in self._bodies:
                skip_hidden_blocks(each)

    @property
    def network(self) -> Any:
        return self.policy["policy"]

    @property
    def config(self) -> Any:
        """A back end looks here for the number of experts."""
        return self.network.config

    @contextmanager
    def dividing_experts(self) -> Iterator[str]:
        check_expert_parallel(self.config, self._settings.expert_parallel)
        self._original_tensors = tensor_recipes(self.network)
        yield self.config.model_type
        self._scorer.find_routers()

    def divide_rows(self, ranks: Ranks, together: Callable[[Attention], Attention]) -> None:
        # A resume may have changed the size, and doesn't read the model.
        check_sequence_parallel(self.network.config.get_text_config(), ranks.size)
        if self._lay_out is not pack_rows:
            raise BadInput(
                f"{type(self.network).__name__} can't take packed rows, which "
                "trainer.sequence_parallel divides. Set it to 1."
            )
        self._sequence = ranks
        for each in self._bodies:
            share_attention(each, together)

    def use_settings(self, job: Job) -> None:
        self._learn_with(job.trainer, job.rollout.sampling)

    def plan(self, share: RankBatch) -> UpdatePlan[MicroBatch]:
        # Dropout would make the trainer's policy differ from the one that sampled.
        self.eval()
        credit, stats = self._estimator.examples_of(share.groups)
        skips_flat = self._settings.skips_flat_groups
        flat = flat_examples(credit, share.version) if skips_flat else set()
        stats["flat_share"] = Mean(len(flat), len(credit))
        lengths = [each.length for each in credit if each not in flat]
        longest = int(share.ranks.max([max(lengths, default=0)])[0])
        self._make_room_for(longest, share.ranks)
        budget = row_budget(self._settings, longest, share.ranks.device.type)
        limit = self._sampling.max_new_tokens
        # Flat examples are averaged over, but not computed.
        minibatches = [
            (self._lay_out([each for each in weights if each not in flat], budget), weights)
            for weights in weighted_minibatches(list(credit), self._settings, limit, share)
        ]
        scored: list[TokenLayout] = []
        if skips_flat:
            examples, stride = entropy_sample([each for each in credit if each in flat], share)
            scored = self._lay_out(examples, budget)
            entropies = self._per_token(scored, share.ranks, self._entropies).values()
            # Each pass counts the other tokens once.
            weight = stride * self._settings.passes
            total, count = sum(each.sum().item() for each in entropies), sum(map(len, entropies))
            stats["entropy"] = Mean(weight * total, weight * count)
        # Use the same layouts as the first pass, so that its ratios are exactly 1.
        first_pass = minibatches[: self._settings.minibatches]
        layouts = [layout for own, _ in first_pass for layout in own]
        per_token = partial(self._per_token, layouts, share.ranks)
        advantages, value_targets = credit, PerToken()
        if "critic" in self.policy:
            values = per_token(self._values)
            advantages, value_targets = critic_advantages(
                values, credit, self._settings, share.ranks
            )
        precomputed = Precomputed(
            share.version,
            advantages,
            value_targets,
            per_token(self._logprobs) if minibatches[1:] else {},
            per_token(self._reference_logprobs) if self._settings.kl_weight else {},
        )
        updates = [
            [MicroBatch(layout, weights, precomputed) for layout in own]
            for own, weights in minibatches
        ]
        return UpdatePlan(updates, stats, work=self._work_of(layouts, updates, scored))

    def suspect(self, groups: list[bytes]) -> SuspectSample:
        samples = (sample for group in map(decode_group, groups) for sample in group)
        suspects = (
            SuspectSample(
                abs(reward), f"{reward:g}, of rollout {each.rollout_id} in task {each.group_index}"
            )
            for each in samples
            if (reward := each.reward) is not None
        )
        return max(suspects, default=SuspectSample())

    def forward(self, micro_batch: MicroBatch | Callable[[], Tensor]) -> tuple[Tensor, Stats]:
        """Passes without a gradient come by here too: ZeRO 3 prefetches from this call on."""
        if callable(micro_batch):
            return micro_batch(), {}
        (layout, weights, precomputed), settings = micro_batch, self._settings
        examples, device = layout.examples, self.network.device

        def joined(per_token: PerToken) -> Tensor:
            return torch.cat([per_token[each] for each in examples]).to(device)

        def repeated(values: Sequence[float]) -> Tensor:
            return torch.tensor(values).repeat_interleave(torch.tensor(layout.sizes)).to(device)

        logprobs, entropies = self._scorer.score(
            layout, self._sequence, entropy_gradient=settings.entropy_weight > 0
        )
        # With one update a step, the proximal policy is the current one.
        proximal = (
            joined(precomputed.proximal_logprobs)
            if precomputed.proximal_logprobs
            else logprobs.detach()
        )
        behaviour = logprobs.new_tensor([value for each in examples for value in each.logprobs])
        sequences = repeated(range(len(examples)))
        token_ids = sequences.new_tensor([token for each in examples for token in each.targets])
        advantages, data = joined(precomputed.advantages), TokenData(examples, device)
        of_teacher: Stats = {}
        if settings.teacher:
            # Its mean over the policy's own samples is the KL divergence from the teacher.
            excess = proximal - data[TEACHER_LOGPROBS]
            advantages = advantages - settings.teacher_weight * excess
            of_teacher["teacher_kl"] = _mean(excess)
        losses, stats = self._policy_loss(
            Actions(logprobs, proximal, behaviour, advantages, sequences, token_ids, data)
        )
        stats |= of_teacher

        terms = {"entropy": (-settings.entropy_weight, entropies)}
        if precomputed.reference_logprobs:
            divergences = kl_estimates(logprobs, joined(precomputed.reference_logprobs))
            terms["kl"] = (settings.kl_weight, divergences)
        if precomputed.value_targets:
            errors = self._values(layout) - joined(precomputed.value_targets)
            terms["value_loss"] = (settings.value_weight, errors.square())
        for name, (weight, values) in terms.items():
            losses = losses + weight * values
            stats[name] = _mean(values)

        is_fresh = [
            version == precomputed.version for each in examples for version in each.versions
        ]
        gaps = (proximal - behaviour).abs()
        stats["logprob_gap"] = _mean(gaps[gaps.new_tensor(is_fresh, dtype=torch.bool)])
        return (losses * repeated([weights[each] for each in examples])).sum(), stats

    def filler(self) -> MicroBatch:
        """It runs every model in full, since ranks may reduce each gradient as it appears."""
        example = Example((-1, -1), (0,), [], [], [], [], [], [])
        (layout,) = self._lay_out([example], 1)
        nothing = {example: torch.empty(0)}
        precomputed = Precomputed(
            NO_VERSION, nothing, nothing if "critic" in self.policy else {}, {}, {}
        )
        return MicroBatch(layout, {example: 0.0}, precomputed)

    def export(self) -> Export:
        network, adapter = self.network, self._adapter
        recipes = (
            adapter.merged_recipes()
            if adapter
            else self._original_tensors or tensor_recipes(network)
        )
        pieces, files, _ = adapter.export() if adapter else Export([], {})
        dtype = torch.float32 if adapter else None
        unchanged = export_files(network, self._model, with_code=self._trusts_code, dtype=dtype)
        return Export(
            [*export_pieces(network, recipes, self._sharding), *pieces],
            {**unchanged, **self._own_files, **files},
            self._sharding,
        )

    def export_adapter(self) -> Export | None:
        if not self._adapter:
            return None
        layers = self._adapter.layers
        adapted = {layer.rpartition(".")[2] for layer in layers}
        splits_a_group = any(
            0 < len(adapted & set(each)) < len(each) for each in INSEPARABLE_LAYERS
        )
        can_merge = not splits_a_group and len(locate_weights(self._model, layers)) == len(layers)
        return self._adapter.export()._replace(sharding=self._sharding) if can_merge else None

    @torch.no_grad()
    def probe(self) -> LogprobProbe:
        """It goes the way of a sample, so an unsupported model is refused before any rollout."""
        self.eval()
        first, *rest = probe_tokens(self.network.config.get_text_config().vocab_size)
        places, temperatures = list(range(len(rest))), [1.0] * len(rest)
        example = Example((-1, -1), (first,), rest[:-1], places, rest, [], [], temperatures)
        (layout,) = self._lay_out([example], 1)
        precision = str(self.network.dtype).removeprefix("torch.")
        logprobs, _ = self(partial(self._logprobs, layout))
        return LogprobProbe(tuple(logprobs.tolist()), precision)

    def _make_room_for(self, longest: int, ranks: Ranks) -> None:
        """Turn activation checkpointing on for good, once a sample would not fit without it."""
        if not self._may_start_checkpointing:
            return
        everyone, memory = ranks.size * self._sequence.size, gpu_memory(ranks.device)
        plan = plan_memory(self._settings, self._size, everyone, longest, memory)
        # GPUs may differ, but under ZeRO 3 all ranks must run the same layers.
        if self._sequence.max(ranks.max([plan.checkpointing]))[0]:
            log.info("Activation checkpointing is now on, for rows of %d tokens.", plan.row_tokens)
            checkpoint_layers(self.policy)
            self._may_start_checkpointing = False

    def _learn_with(self, settings: TrainerSettings, sampling: Sampling) -> None:
        self._settings, self._sampling = settings, sampling
        self._estimator = AdvantageEstimator(settings, sampling)
        self._policy_loss = policy_loss(settings)

    def _work_of(
        self, layouts: list[TokenLayout], updates: list[list[MicroBatch]], flat: list[TokenLayout]
    ) -> Work:
        """`layouts` and `flat` are those of the passes without a gradient, before the updates."""
        trained = [each.layout for update in updates for each in update]
        passes_before = {"policy": (len(updates) > 1) + bool(self._settings.kl_weight), "critic": 1}
        flops = sum(
            sum(counter.count(each, backward=True) for each in trained)
            + passes_before[name] * sum(counter.count(each, backward=False) for each in layouts)
            for name, counter in self._flops.items()
        )
        flops += sum(self._flops["policy"].count(each, backward=False) for each in flat)
        return Work(sum(len(each.context_lengths) for each in trained), flops)

    @torch.no_grad()
    def _per_token(self, layouts: list[TokenLayout], ranks: Ranks, measure: Measure) -> PerToken:
        if self._sharding.is_divided:
            # Every pass gathers the weights, so each rank must make as many.
            (most,) = ranks.max([len(layouts)])
            for _ in range(int(most) - len(layouts)):
                self(partial(measure, self.filler().layout))
        per_token: PerToken = {}
        for layout in layouts:
            values, _ = self(partial(measure, layout))
            per_token.update(zip(layout.examples, values.cpu().split(layout.sizes), strict=True))
        return per_token

    def _logprobs(self, layout: TokenLayout) -> Tensor:
        return self._scorer.score(layout, self._sequence).logprobs

    def _entropies(self, layout: TokenLayout) -> Tensor:
        return self._scorer.score(layout, self._sequence).entropies

    def _values(self, layout: TokenLayout) -> Tensor:
        values: Tensor = self.policy["critic"](layout, self._sequence)
        return values

    def _reference_logprobs(self, layout: TokenLayout) -> Tensor:
        with self._adapter.disabled() if self._adapter else nullcontext():
            scorer = self._reference_scorer
            return scorer.score(layout, self._sequence, use_recorded_routing=False).logprobs


def _mean(values: Tensor) -> Mean:
    return Mean(values.sum().item(), len(values))
