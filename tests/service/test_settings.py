import pytest
import torch
from pydantic import ValidationError

from crispseg.models.errors import ModelError
from crispseg.models.imaging.baseline_jpeg import GpuDecodeError
from crispseg.service import settings_resolution
from crispseg.service.errors import UsageError
from crispseg.service.settings import Settings
from crispseg.service.settings_resolution import get_default_worker_count, resolve_settings


def test_settings_ignore_variables_of_kubernetes_service(monkeypatch):
    expected = Settings()
    service_variables = {
        "CRISPSEG_PORT": "tcp://10.0.0.11:80",
        "CRISPSEG_PORT_80_TCP": "tcp://10.0.0.11:80",
        "CRISPSEG_PORT_80_TCP_PORT": "80",
        "CRISPSEG_SERVICE_HOST": "10.0.0.11",
        "CRISPSEG_SERVICE_PORT": "80",
    }
    for name, value in service_variables.items():
        monkeypatch.setenv(name, value)
    assert Settings() == expected


def test_settings_read_port_from_environment(monkeypatch):
    monkeypatch.setenv("CRISPSEG_PORT", "9000")
    assert Settings().port == 9000
    assert Settings(port=9001).port == 9001


def test_settings_split_models_in_environment_at_commas(monkeypatch, tmp_path):
    monkeypatch.setenv("CRISPSEG_MODEL", "first, owner/second")
    assert Settings().model == ["first", "owner/second"]
    assert Settings(model=["third,fourth"]).model == ["third,fourth"]
    directory = tmp_path / "cats,dogs"
    directory.mkdir()
    monkeypatch.setenv("CRISPSEG_MODEL", str(directory))
    assert Settings().model == [str(directory)]


def test_get_single_model_refuses_several_models():
    assert Settings(model="first").get_single_model() == "first"
    with pytest.raises(UsageError, match="one model"):
        Settings(model=["first", "second"]).get_single_model()


def test_resolve_settings_decodes_on_cpu_without_gpu():
    assert resolve_settings(Settings(device="cpu", jpeg_decoder="gpu")).jpeg_decoder == "cpu"


def test_resolve_settings_needs_working_decoder_for_gpu(monkeypatch):
    def check_decoder(device):
        raise GpuDecodeError("no hardware")

    monkeypatch.setattr(settings_resolution, "choose_device", torch.device)
    monkeypatch.setattr(settings_resolution, "check_decoder", lambda device: None)
    assert resolve_settings(Settings(device="cuda:0", max_job_bytes=1)).jpeg_decoder == "gpu"
    monkeypatch.setattr(settings_resolution, "check_decoder", check_decoder)
    assert resolve_settings(Settings(device="cuda:0", max_job_bytes=1)).jpeg_decoder == "cpu"
    with pytest.raises(ModelError, match="no hardware"):
        resolve_settings(Settings(device="cuda:0", max_job_bytes=1, jpeg_decoder="gpu"))


def test_settings_reject_url_as_port_option():
    with pytest.raises(ValidationError, match="port"):
        Settings(port="tcp://10.0.0.11:80")


def test_settings_reject_blank_api_key():
    with pytest.raises(ValidationError, match="blank"):
        Settings(api_key=" \n")


def test_resolve_settings_leaves_no_field_unset():
    resolved = resolve_settings(Settings(api_key="key"))
    assert [name for name, value in resolved if value is None and not name.startswith("label_studio")] == []


def test_resolve_settings_keeps_given_values():
    settings = Settings(
        device="cpu", workers=3, jpeg_decoder="cpu", max_batch=5, max_queue=7, max_job_bytes=11, port=13
    )
    assert dict(resolve_settings(settings)) == dict(settings)


@pytest.mark.parametrize(("cpu_count", "expected_gpu_workers"), [(1, 1), (4, 2), (16, 10), (192, 12)])
def test_default_worker_count_follows_cpu_count(monkeypatch, cpu_count, expected_gpu_workers):
    monkeypatch.setattr(settings_resolution, "get_cpu_count", lambda: cpu_count)
    assert get_default_worker_count("cuda") == expected_gpu_workers
    assert get_default_worker_count("cpu") == 1
