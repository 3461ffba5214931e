import threading
from dataclasses import replace

import pytest
import torch

from crispseg.models.errors import ModelError
from crispseg.models.inference import refiner
from crispseg.models.inference.batching import BatchLimits
from crispseg.models.inference.jobs import Prediction, RefineJob
from crispseg.service.engine.failures import translate_file_error
from crispseg.service.engine.scheduler import Scheduler
from crispseg.service.errors import UnavailableError

from helpers.server import make_scene

PIXELS, MASK = make_scene()
COLOR_JOB = RefineJob(PIXELS, MASK.shape, prediction=Prediction("mask", MASK, 4))


def test_scheduler_runs_other_jobs_while_the_prompt_network_loads_and_reports_a_failure(monkeypatch):
    download_finished = threading.Event()

    def fail_download():
        download_finished.wait(60)
        raise ModelError("can't download the backbone")

    monkeypatch.setattr(refiner, "load_prompt_network", fail_download)
    scheduler = Scheduler(
        [],
        refiner.Refiner(torch.device("cpu")),
        translate_file_error,
        limits=BatchLimits(4, 10**9),
        max_queue=4,
        max_job_bytes=10**9,
        timeout=None,
    )
    waiting = scheduler.submit(replace(COLOR_JOB, guide="features"))
    assert scheduler.submit(COLOR_JOB).result(50).labels.shape == MASK.shape
    assert not waiting.done()
    download_finished.set()
    with pytest.raises(UnavailableError, match="need DINOv2: can't download"):
        waiting.result(60)
