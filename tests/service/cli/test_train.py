"""`crispseg train`, from the files of a data set to a served model."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from crispseg.models.loading import load_model
from crispseg.models.losses import DenseCrfLoss
from crispseg.models.training import loop
from crispseg.models.training.loop import TrainingLoop

from helpers.cli import run_command, write_files
from helpers.inputs import get_agreement
from helpers.server import encode_image

# Small enough for a step to take a fraction of a second.
OPTIONS = ["--classes", "ground,disc", "--network-side", 196, "--crop", 400, "--batch-size", 3, "--device", "cpu"]
SHORT_RUN = [*OPTIONS, "--epochs", 1, "--crf-epochs", 1]


def make_disc_scene(seed):
    """Return a speckled disc on a smooth ground, and its mask of 0 and 255."""
    generator = np.random.default_rng(seed)
    y, x = np.indices((150, 200))
    is_inside = np.hypot(y - generator.integers(50, 100), x - generator.integers(60, 140)) < 55
    speckles = generator.integers(170, 256, (150, 200, 1)) * [1, 0.4, 0]
    return np.where(is_inside[..., None], speckles, [20, 90, 160]).astype(np.uint8), is_inside * np.uint8(255)


def write_dataset(directory, image_count):
    for index in range(image_count):
        pixels, mask = make_disc_scene(index)
        files = {f"images/{index}.png": encode_image(pixels), f"masks/{index}.png": encode_image(mask)}
        write_files(directory, **files)
    return directory


@pytest.fixture
def small_dataset(tmp_path):
    return write_dataset(tmp_path / "data", 4)


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    dataset = write_dataset(directory / "data", 10)
    assert run_command("train", dataset, *OPTIONS, "--epochs", 8, "--crf-epochs", 1, "--out", directory / "model") == 0
    return directory


def interrupt_training(monkeypatch, *arguments):
    """Run `crispseg train` until its first checkpoint is saved."""
    save_checkpoint = TrainingLoop._save_checkpoint

    def save_and_interrupt(training_loop, next_step):
        save_checkpoint(training_loop, next_step)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_save_checkpoint", save_and_interrupt)
        assert run_command("train", *arguments) == 130


def test_train_gives_a_model_that_segments_a_new_image(trained_directory):
    pixels, target = make_disc_scene(99)
    (mask,) = load_model(trained_directory / "model", "cpu").segment([pixels])
    assert get_agreement(mask, target > 0) > 0.97


def test_train_learns_the_crf_matrices(trained_directory):
    state = load_file(trained_directory / "model" / "weights.safetensors")
    assert not torch.equal(state["crf.compatibility_matrix"], torch.eye(2))


@pytest.mark.parametrize(
    ("labeled_row_step", "options", "expected_gradients"),
    [(20, [], [1, 1]), (20, ["--crf-loss", 0], []), (2, [], []), (2, ["--crf-loss", 0.5], [0.5, 0.5])],
)
def test_train_uses_the_dense_crf_loss_for_sparse_labels_or_on_request(
    tmp_path, monkeypatch, labeled_row_step, options, expected_gradients
):
    dataset = write_dataset(tmp_path / "data", 1)
    scribbles = np.full((150, 200), 255, np.uint8)
    scribbles[::labeled_row_step] = make_disc_scene(0)[1][::labeled_row_step] > 0
    write_files(dataset, **{"masks/0.png": encode_image(scribbles)})
    gradients = []
    forward = DenseCrfLoss.forward

    def record_gradient(*arguments):
        loss = forward(*arguments)
        if loss.requires_grad:
            loss.register_hook(lambda gradient: gradients.append(gradient.item()))
        return loss

    monkeypatch.setattr(DenseCrfLoss, "forward", record_gradient)
    assert run_command("train", dataset, *SHORT_RUN, "--batch-size", 1, *options, "--out", tmp_path / "model") == 0
    assert gradients == expected_gradients


def test_train_removes_its_checkpoint(trained_directory):
    assert sorted(path.name for path in trained_directory.iterdir()) == ["data", "model"]


def test_train_draws_images_targets_and_predictions(trained_directory):
    preview = np.array(Image.open(trained_directory / "model" / "preview.png"))
    target, prediction = preview[:, 404:804], preview[:, 808:]
    assert {tuple(color) for color in target.reshape(-1, 3).tolist()} == {(0, 0, 0), (128, 0, 0)}
    assert get_agreement(prediction[..., 0], target[..., 0]) > 0.97


def test_train_records_the_scores_that_eval_gives_for_its_held_out_images(trained_directory, capsys):
    model_directory = trained_directory / "model"
    assert run_command("eval", trained_directory / "data", "--model", model_directory, "--device", "cpu", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    recorded = json.loads((model_directory / "model.json").read_text())["validation"]
    assert report["classes"] == ["ground", "disc"]
    assert report["with_crf"]["mean"] == pytest.approx(recorded["with CRF"], abs=0.01)
    assert recorded["with CRF"] > max(90, recorded["network alone"])


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_train_resumes_to_the_same_weights(small_dataset, tmp_path, monkeypatch, capsys, lora_rank):
    arguments = [small_dataset, *SHORT_RUN, "--lora-rank", lora_rank, "--out"]
    assert run_command("train", *arguments, tmp_path / "whole") == 0
    interrupt_training(monkeypatch, *arguments, tmp_path / "resumed")
    assert not (tmp_path / "resumed").exists()
    assert run_command("train", *arguments, tmp_path / "resumed") == 0
    assert "resuming at step 1 of 4" in capsys.readouterr().out
    whole, resumed = (load_file(tmp_path / name / "weights.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole)
    assert any(key.endswith(".up") and tensor.any() for key, tensor in whole.items()) == bool(lora_rank)


def test_train_does_not_resume_with_another_setting(small_dataset, tmp_path, monkeypatch, capsys):
    arguments = [small_dataset, *SHORT_RUN, "--out", tmp_path / "model"]
    interrupt_training(monkeypatch, *arguments)
    assert run_command("train", *arguments, "--seed", 1) == 1
    assert "other data or settings (seed)" in capsys.readouterr().err


def test_train_does_not_resume_with_a_changed_image(small_dataset, tmp_path, monkeypatch, capsys):
    arguments = [small_dataset, *SHORT_RUN, "--out", tmp_path / "model"]
    interrupt_training(monkeypatch, *arguments)
    shutil.copy(small_dataset / "images/0.png", small_dataset / "images/1.png")
    assert run_command("train", *arguments) == 1
    assert "other data or settings (images or masks)" in capsys.readouterr().err


def test_train_saves_no_model_when_the_last_step_diverges(small_dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "JOINT_RATE_FRACTION", 1e9)
    arguments = [small_dataset, *SHORT_RUN, "--batch-size", 4, "--out", tmp_path / "model"]
    assert run_command("train", *arguments) == 1
    assert "training has diverged" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()
    assert torch.load(tmp_path / "model.checkpoint")["progress"]["step"] == 1


def test_train_names_the_options_that_need_less_gpu_memory(small_dataset, tmp_path, monkeypatch, capsys):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainingLoop, "_compute_step_loss", run_out_of_memory)
    assert run_command("train", small_dataset, *SHORT_RUN, "--out", tmp_path / "model") == 1
    assert "smaller --batch-size or --crop" in capsys.readouterr().err


def test_train_names_a_damaged_checkpoint(small_dataset, tmp_path, capsys):
    write_files(tmp_path, **{"model.checkpoint": b"PK"})
    assert run_command("train", small_dataset, *SHORT_RUN, "--out", tmp_path / "model") == 1
    assert "model.checkpoint can't be read" in capsys.readouterr().err


def test_train_says_when_there_is_nothing_to_validate_on(tmp_path, capsys):
    assert run_command("train", write_dataset(tmp_path / "data", 1), *SHORT_RUN, "--out", tmp_path / "model") == 0
    output = capsys.readouterr()
    assert "no images to validate on" in output.out
    assert not output.err  # progress bars appear only on a terminal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--holdout", -1], "holdout"),
        (["--epochs", 0], "epochs"),
        (["--architecture", "resnet50-fcn8s", "--lora-rank", 4], "doesn't support LoRA"),
    ],
)
def test_train_names_an_invalid_option(small_dataset, tmp_path, capsys, options, message):
    assert run_command("train", small_dataset, *SHORT_RUN, *options, "--out", tmp_path / "model") == 1
    assert message in capsys.readouterr().err
