import pytest
import torch

from crispseg.models.losses import DenseCrfLoss

from helpers.inputs import get_cosine, get_relative_error, make_crf_inputs


def compute_exact_loss(logits, guide, sigma_xy, sigma_color):
    """Sum over all pairs of pixels."""
    coordinates = torch.cartesian_prod(*map(torch.arange, logits.shape[2:])) / torch.tensor(sigma_xy)
    losses = []
    for probabilities, colors in zip(logits.softmax(1).flatten(2).mT, guide.flatten(2).mT, strict=True):
        features = torch.cat([coordinates, colors / sigma_color], 1)
        affinities = torch.exp(-(features[:, None] - features).square().sum(2) / 2)
        losses.append((affinities * (probabilities @ (1 - probabilities).T)).sum() / affinities.sum())
    return torch.stack(losses).mean()


@pytest.mark.parametrize(("shape", "sigma_xy"), [((14, 18), (4.1, 9.3)), ((5, 6, 7), (2.3, 4.1, 5.3))])
def test_dense_crf_loss_value_and_gradients_agree_with_brute_force(compiled, shape, sigma_xy):
    _, guide = make_crf_inputs("cpu", shape=shape, batch_size=2)
    guide = guide.float().requires_grad_()
    logits = (guide.detach() / 8 + torch.randn(guide.shape)).requires_grad_()
    actual = DenseCrfLoss(sigma_xy, 21)(logits.to(compiled), guide.to(compiled))
    expected = compute_exact_loss(logits, guide, sigma_xy, 21)
    assert get_relative_error(actual, expected) < 0.03
    logits_gradient, guide_gradient = torch.autograd.grad(actual, [logits, guide])
    expected_logits_gradient, expected_guide_gradient = torch.autograd.grad(expected, [logits, guide])
    assert get_relative_error(logits_gradient, expected_logits_gradient) < 0.25
    assert get_cosine(guide_gradient, expected_guide_gradient) > 0.95


def test_dense_crf_loss_passes_gradcheck(compiled):
    logits, guide = make_crf_inputs(compiled, shape=(3, 4), batch_size=2)
    loss = DenseCrfLoss(3, 21)
    assert torch.autograd.gradcheck(lambda x: loss(x, guide), logits.double().requires_grad_(), nondet_tol=1e-10)


def test_dense_crf_loss_is_zero_only_if_labels_follow_the_guide(compiled):
    guide = torch.zeros(1, 1, 8, 8, dtype=torch.uint8, device=compiled)
    guide[..., 4:] = 200
    logits = guide.float() - 100
    assert DenseCrfLoss()(logits, guide) < 1e-6
    assert DenseCrfLoss()(logits.mT, guide).item() == pytest.approx(0.5, abs=0.02)


def test_dense_crf_loss_of_one_channel_is_that_of_two_classes():
    logits, guide = make_crf_inputs("cpu", label_count=2)
    assert get_relative_error(DenseCrfLoss()(logits.diff(dim=1), guide), DenseCrfLoss()(logits, guide)) < 1e-5


def test_dense_crf_loss_ignores_masked_pixels(compiled):
    logits, guide = make_crf_inputs(compiled, batch_size=2)
    guide[..., 4:] += 180  # far in color, so that these pixels add no vertices near the others
    logits[..., 4:] = torch.nan
    mask = logits[:, 0].isfinite()
    mask[1] = False
    actual = DenseCrfLoss()(logits.requires_grad_(), guide, mask)
    assert get_relative_error(actual, DenseCrfLoss()(logits[:1, ..., :4], guide[:1, ..., :4]) / 2) < 1e-5
    actual.backward()
    assert torch.equal(logits.grad.abs().sum(1) != 0, mask)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [(torch.ones(1, 6, 7), TypeError, "mask must be one of torch.bool"), (torch.ones(6, 7) > 0, ValueError, "axis 1")],
)
def test_dense_crf_loss_rejects_an_invalid_mask(mask, error, message):
    with pytest.raises(error, match=message):
        DenseCrfLoss()(*make_crf_inputs("cpu"), mask)
