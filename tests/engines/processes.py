"""Starting programs under the engines' Python."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

# Without the addresses, an engine looks up its own by way of an outside one.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
}
_PATIENCE_SECONDS = 900


def engine_python():
    if not os.environ.get("VLLM_PYTHON"):
        pytest.skip("needs VLLM_PYTHON: run `make test-engines`")
    return Path(os.environ["VLLM_PYTHON"])


@contextmanager
def running(command, log, **environment):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            env={**os.environ, **ENVIRONMENT, **environment},
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the processes that it started
        process.wait()


def wait_until(ready, process, log):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not ready():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.2)


@contextmanager
def case_runner(script, folder):
    """Yields a function that has `script` run one case, and returns its result."""
    log, result, done = folder / "log", folder / "result.pt", folder / "done"
    with running([engine_python(), Path(__file__).with_name(script)], log) as process:

        def run(**case):
            result.unlink(missing_ok=True)
            done.unlink(missing_ok=True)
            print(json.dumps({**case, "result": result, "done": done}, default=str), file=process.stdin)
            process.stdin.flush()
            wait_until(done.exists, process, log)
            assert result.exists(), log.read_text()[-4000:]
            return torch.load(result, weights_only=True)

        yield run
