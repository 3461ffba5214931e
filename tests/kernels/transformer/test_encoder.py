import pytest
import torch
from torch.nn.functional import conv2d, gelu, layer_norm, linear, scaled_dot_product_attention

from crispseg.kernels.transformer.encoder import Encoder, is_encoder_supported
from crispseg.kernels.transformer.weights import Layer, Linear

from helpers.inputs import get_relative_error

WIDTH = 128
PATCH_SIZE = 2
EPSILON = 1e-2  # large enough to affect the result
MEAN = torch.tensor([120.0, 110.0, 100.0]).view(3, 1, 1)
STD = torch.tensor([60.0, 50.0, 70.0]).view(3, 1, 1)


def make_linear(output_count, input_count):
    return Linear(torch.randn(output_count, input_count) / input_count**0.5, torch.randn(output_count) / 2)


def make_layer():
    shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
    return Layer(*(make_linear(*shape) for shape in shapes))


class Transformer:
    """Random weights for images of `grid_size` patches."""

    def __init__(self, grid_size, stages=(1,)):
        self.stages = stages
        self.patch_weight = torch.randn(WIDTH, 3, PATCH_SIZE, PATCH_SIZE) / 4
        self.positions = 1 + torch.randn(1 + grid_size[0] * grid_size[1], WIDTH) / 4
        self.layers = [make_layer() for _ in range(max(stages))]

    def encode(self, images, device):
        if not is_encoder_supported(device):
            pytest.skip(f"the encoder doesn't support this {device}")
        layers = [layer.convert(lambda pair: Linear(*(x.to(device) for x in pair))) for layer in self.layers]
        encoder = Encoder(MEAN.to(device), STD.to(device), self.patch_weight.to(device), layers, self.stages, EPSILON)
        return encoder.encode_images(images.to(device), encoder.pack_positions(self.positions.to(device))).cpu()

    def compute_reference(self, images):
        def normalize(x):
            return layer_norm(x, [WIDTH], eps=EPSILON)

        patches = conv2d((images - MEAN) / STD, self.patch_weight, stride=PATCH_SIZE)
        tokens = self.positions.repeat(len(images), 1, 1)
        tokens[:, 1:] += patches.flatten(2).mT
        outputs = []
        for layer in self.layers:
            qkv = linear(normalize(tokens), *layer.qkv).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
            tokens = tokens + linear(attended, *layer.attention_output)
            tokens = tokens + linear(gelu(linear(normalize(tokens), *layer.mlp_input)), *layer.mlp_output)
            outputs.append(normalize(tokens))
        return torch.stack([outputs[stage - 1] for stage in self.stages], 2)


def make_images(batch_size, grid_size):
    return 255 * torch.rand(batch_size, 3, PATCH_SIZE * grid_size[0], PATCH_SIZE * grid_size[1])


def assert_matches_reference(transformer, images, device):
    output = transformer.encode(images, device)
    expected = transformer.compute_reference(images)
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=1e-2)
    assert get_relative_error(output, expected) < 1e-3


def test_encoder_matches_reference(device):
    assert_matches_reference(Transformer((7, 10), stages=(2, 3)), make_images(2, (7, 10)), device)


@pytest.mark.parametrize(("batch_size", "grid_size"), [(1, (1, 1)), (3, (1, 47)), (1, (8, 6)), (5, (26, 36))])
def test_encoder_matches_reference_at_any_size(compiled, batch_size, grid_size):
    assert_matches_reference(Transformer(grid_size, stages=(1, 2)), make_images(batch_size, grid_size), compiled)


def test_encoder_handles_tokens_parallel_to_weights(compiled):
    """These give the largest sums in the CPU's integer products. A row of zeros has no scale at all."""
    transformer = Transformer((2, 2))
    images = make_images(1, (2, 2))
    patch = ((images - MEAN) / STD)[0, :, :PATCH_SIZE, :PATCH_SIZE]
    transformer.patch_weight[0::2] = patch / 8
    transformer.patch_weight[1::2] = -patch / 8
    transformer.layers[0].mlp_input.weight[0] = 0
    assert_matches_reference(transformer, images, compiled)


def test_encoder_output_is_independent_of_batch(compiled):
    transformer = Transformer((26, 36))
    images = make_images(6, (26, 36))
    images[0] = torch.nan
    in_batch = transformer.encode(images, compiled)[1:2]
    tolerance = 1e-2 if compiled.type == "cuda" else 0
    torch.testing.assert_close(in_batch, transformer.encode(images[1:2], compiled), rtol=0, atol=tolerance)


def test_encoder_rejects_unsupported_width():
    with pytest.raises(ValueError, match="multiple of 64, not 96"):
        Encoder(MEAN, STD, torch.zeros(96, 3, 2, 2), [], [], EPSILON)
