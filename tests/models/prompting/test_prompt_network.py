import numpy as np
import pytest
import torch

from crispseg.models.prompting.evidence import RIDGE_PENALTY, compute_ridge_evidence
from crispseg.models.prompting.network import load_prompt_network

from helpers.inputs import load_sample_image


@pytest.fixture(scope="module")
def network():
    return load_prompt_network()


@torch.no_grad()
def test_prompt_decoder_ignores_label_order_and_absent_labels(network):
    pixels = np.array(load_sample_image("astronaut", (84, 70)))
    features = network.encode_images(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())
    prompt = torch.zeros(1, 3, 40, 48)
    for label in range(3):
        prompt[0, label, 5 + 12 * label, 10:30] = 1
    expected = network.head["decoder"](features, prompt)[-1].softmax(1)
    shuffled = torch.zeros(1, 5, 40, 48)
    shuffled[:, [4, 0, 2]] = prompt
    actual = network.head["decoder"](features, shuffled)[-1].softmax(1)
    torch.testing.assert_close(actual[:, [4, 0, 2]], expected, atol=1e-3, rtol=0)


def test_ridge_evidence_matches_the_exact_solution():
    inputs = torch.nn.functional.normalize(torch.randn(60, 16), dim=1)
    targets = torch.zeros(2, 60)
    targets[0, :20] = targets[1, 20:40] = 1
    known = inputs[:40]
    weights = torch.linalg.solve(known.T @ known / 40 + RIDGE_PENALTY * torch.eye(16), inputs.T @ targets.T / 40)
    actual = compute_ridge_evidence(inputs.view(1, 6, 10, 16), targets.view(1, 2, 6, 10))
    torch.testing.assert_close(actual.view(2, 60), (inputs @ weights).T, atol=1e-3, rtol=0)
