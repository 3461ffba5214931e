"""The baseline for `server.py`: crispseg's model and codecs behind LitServe, with LitServe's batching."""

import argparse

import litserve
from fastapi import Request, Response

from crispseg.models.imaging.baseline_jpeg import BaselineJpeg, check_scan
from crispseg.models.inference.jobs import Result, SegmentJob
from crispseg.models.outputs.label_mapping import LabelMapping
from crispseg.service.codecs.formats import OUTPUT_FORMATS
from crispseg.service.codecs.images import read_job_image
from crispseg.service.settings import Settings

PNG_FORMAT = OUTPUT_FORMATS["png"]


class SegmentApi(litserve.LitAPI):
    settings: Settings

    def setup(self, device: str) -> None:
        # Imported here, so that only LitServe's inference workers load the kernels.
        from crispseg.models.inference.warmup import warm_up
        from crispseg.models.loading import load_model

        self.model = load_model(self.settings.get_single_model(), device)
        warm_up(self.model, self.max_batch_size, max_label_count=2)

    def decode_request(self, request: Request) -> SegmentJob:
        pixels, size = read_job_image(request["image"].file.read(), self.settings, lambda _: None)
        if isinstance(pixels, BaselineJpeg):
            check_scan(pixels)
        return SegmentJob(pixels, size)

    def predict(self, jobs: SegmentJob | list[SegmentJob]) -> Result | list[Result]:
        if isinstance(jobs, list):
            return list(self.model.run(jobs))
        return next(self.model.run([jobs]))

    def encode_response(self, result: Result) -> Response:
        label_mapping = LabelMapping.from_label_count(len(self.model.classes))
        return Response(PNG_FORMAT.encode(result, label_mapping), media_type=PNG_FORMAT.media_type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--port", "--workers", "--batch"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)  # LitServe's default is the CPU
    parser.add_argument("--jpeg-decoder", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--model", required=True)
    arguments = parser.parse_args()
    batch_timeout = 0.001 if arguments.batch > 1 else 0
    api = SegmentApi(max_batch_size=arguments.batch, batch_timeout=batch_timeout, api_path="/v1/segment")
    api.settings = Settings(model=[arguments.model], jpeg_decoder=arguments.jpeg_decoder)
    server = litserve.LitServer(
        api, accelerator=arguments.device, devices=1, workers_per_device=arguments.workers, fast_queue=True
    )
    server.run(host="127.0.0.1", port=arguments.port, generate_client_file=False, log_level="warning")


if __name__ == "__main__":
    main()
