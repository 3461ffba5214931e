import pytest
import torch

from crispseg.models import serialization
from crispseg.models.networks import fcn
from crispseg.models.presets import find_presets

from helpers.inputs import get_relative_error, load_sample_image, to_guide


@pytest.mark.parametrize(
    ("preset", "is_encoder_supported"), [("dinov2s-fcn", True), ("dinov2s-ade150", True), ("dinov2s-fcn", False)]
)
def test_compute_score_rows_matches_float32_forward(compiled, monkeypatch, preset, is_encoder_supported):
    if not is_encoder_supported:
        monkeypatch.setattr(fcn, "is_encoder_supported", lambda device: False)
    network = serialization.read_model(find_presets()[preset])[1].network.eval()
    images = torch.cat([to_guide(load_sample_image(name, (154, 98))) for name in ("chelsea", "astronaut")]).float()
    with torch.no_grad():
        expected = network(images).movedim(1, 3)
    network.prepare_for_inference(compiled)
    with torch.autocast(compiled.type, torch.bfloat16, enabled=is_encoder_supported):  # must have no effect
        rows = network.compute_score_rows(images.to(compiled), torch.float32).cpu()
    label_count = expected.shape[3]
    assert rows.shape == (*expected.shape[:3], {21: 24, 150: 160}[label_count])
    assert rows[..., label_count:].isneginf().all()
    assert get_relative_error(rows[..., :label_count], expected) < (2e-3 if compiled.type == "cuda" else 1e-3)
