import math

import pytest
import torch

from hpc_rl.algorithms.losses import Actions, cispo, clipped, gspo, kl_estimates
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import metrics_of


@pytest.mark.parametrize(
    ("current", "proximal", "behaviour", "advantage", "over_cap", "loss", "slope", "metric"),
    [
        pytest.param(0.44, 0.4, 0.8, 2, "mask", -1.1, -1.1, None, id="weighted"),
        pytest.param(0.6, 0.4, 0.4, 1, "mask", -1.2, 0, "clipped_share", id="gain is clipped"),
        pytest.param(0.2, 0.4, 0.4, -1, "mask", 0.8, 0, "clipped_share", id="retreat is clipped"),
        pytest.param(0.6, 0.4, 0.4, -1, "mask", 1.5, 1.5, None, id="harm is not clipped"),
        pytest.param(0.4, 0.4, 0.1, 1, "truncate", -2, -2, "capped_share", id="truncated"),
        pytest.param(0.4, 0.4, 0.1, 1, "mask", 0, 0, "capped_share", id="masked"),
        pytest.param(0.4, 0.4, 0.0, 1, "mask", 0, 0, "capped_share", id="infinite weight"),
    ],
)
def test_the_loss_and_its_slope_are_the_formulas(
    current, proximal, behaviour, advantage, over_cap, loss, slope, metric
):
    logs = [torch.tensor([each]).log().requires_grad_() for each in (current, proximal)]
    known = torch.tensor([behaviour]).log(), torch.tensor([float(advantage)]), torch.tensor([0])
    actions = Actions(*logs, *known)

    losses, stats = clipped(actions, TrainerSettings(over_cap=over_cap))
    losses.sum().backward()

    assert losses.tolist() == pytest.approx([loss])
    assert logs[0].grad.item() == pytest.approx(slope)
    assert logs[1].grad is None
    assert {name for name, share in metrics_of(stats).items() if share} == {metric} - {None}


def evaluate(loss, ratios, advantages, sequences, **settings):
    """Each action had a probability of 0.1 when the step began, and of 0.2 when it was taken."""
    logprobs = (0.1 * torch.tensor(ratios)).log().requires_grad_()
    proximal, behaviour = (torch.full_like(logprobs, math.log(each)) for each in (0.1, 0.2))
    actions = Actions(
        logprobs, proximal, behaviour, torch.tensor(advantages), torch.tensor(sequences)
    )
    losses, stats = loss(actions, TrainerSettings(**settings))
    losses.sum().backward()
    return losses.tolist(), logprobs.grad.tolist(), metrics_of(stats)["clipped_share"]


def test_the_upper_bound_can_be_higher_than_the_lower():
    losses, slopes, _ = evaluate(clipped, [1.25, 1.3, 0.75], [2, 2, -2], [0, 1, 2], clip_high=0.28)
    assert losses == pytest.approx([-1.25, -1.28, 0.8])
    assert slopes == pytest.approx([-1.25, 0, 0])


def test_gspo_clips_a_sequence_by_the_geometric_mean_of_its_ratios():
    # The means are 1.1 and 2. By its own ratio, the first token would be clipped and the last not.
    losses, slopes, share = evaluate(gspo, [2.42, 0.5, 8, 1, 1], [2] * 5, [0, 0, 1, 1, 1])
    assert losses == pytest.approx([-1.1, -1.1, -1.2, -1.2, -1.2])
    assert slopes == pytest.approx([-1.1, -1.1, 0, 0, 0])
    assert share == 3 / 5


def test_cispo_bounds_a_tokens_weight_and_keeps_its_gradient():
    losses, slopes, share = evaluate(cispo, [8, 0.1], [2, -2], [0, 0], clip=1, clip_high=4)
    assert losses == pytest.approx([-5 * math.log(0.8), 0.1 * math.log(0.01)])
    assert slopes == pytest.approx([-5, 0.1])
    assert share == 1 / 2


@pytest.mark.parametrize(("floor", "slope"), [(0.49, -1), (0.51, 0)])
def test_a_token_whose_weight_is_below_the_floor_is_not_trained(floor, slope):
    assert evaluate(clipped, [1], [2], [0], importance_floor=floor)[1] == pytest.approx([slope])


@pytest.mark.parametrize("loss", [clipped, gspo, cispo])
def test_a_sequence_is_masked_if_it_has_drifted_and_its_advantage_is_negative(loss):
    # The means of log(behaviour / current) are 0.80, 0.80 and 0.60. The last has a token at 0.80.
    batch = [0.9, 0.9, 0.9, 0.9, 0.9, 1.34], [-1, -1, 1, 1, -1, -1], [0, 0, 1, 1, 2, 2]
    plain, masked = (evaluate(loss, *batch, max_sequence_kl=limit)[1] for limit in (None, 0.7))
    assert all(plain) and masked == [0, 0, *plain[2:]]


def test_the_kl_estimates_average_to_the_divergence():
    policy, reference = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1])
    estimates = kl_estimates(policy.log(), reference.log())
    assert estimates.tolist() == pytest.approx([0.8 - math.log(1.8), -0.8 - math.log(0.2)])
    assert (policy @ estimates).item() == pytest.approx(math.log(5 / 3))
