"""The start-up of a runner, shared by the runner process and the Ray replica. Imports PyTorch."""

import gc

from crispseg.models.cpu_count import limit_compute_threads
from crispseg.models.errors import CrispsegError, get_first_line
from crispseg.service.engine.runner import Runner, create_server_runner
from crispseg.service.errors import StartupError
from crispseg.service.logging_config import logger
from crispseg.service.processes.codec_warmup import compile_other_encoders
from crispseg.service.settings import ResolvedSettings


def start_runner(settings: ResolvedSettings) -> Runner:
    """Load and warm up the model, and return its runner.

    Raises `ModelError` if the model can't be loaded, and `StartupError` if its warm-up fails.
    """
    limit_compute_threads()
    gc.freeze()  # as below; a compilation triggers many collections
    try:
        runner = create_server_runner(settings)
    except CrispsegError:
        logger.debug("the model failed to start", exc_info=True)
        raise
    except Exception as error:
        logger.exception("the warm-up failed")  # unexpected, so the traceback is needed to find the cause
        raise StartupError(f"warm-up failed: {get_first_line(error)}") from error
    compile_other_encoders()
    gc.freeze()  # or each full collection would pause to traverse every object that PyTorch has imported
    return runner
