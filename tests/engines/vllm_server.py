"""The real vLLM as a server on 127.0.0.1, started by a command that the product prints."""

import socket
from contextlib import contextmanager

import httpx

from tests.engines.processes import engine_python, running, wait_until

# On a processor with AMX, vLLM would choose an MLA backend that refuses float32. Target and head each choose.
MLA_BACKEND = "CPU_MLA"


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def vllm_server(command, url, folder):
    """Yields once it answers at `url`. Its log goes into `folder`, and it can import modules from there."""
    program, *arguments = command
    arguments += ["--host", "127.0.0.1", "--port", httpx.URL(url).port, "--dtype", "float32"]
    arguments += ["--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}', "--max-num-seqs", 4]
    arguments += ["--kv-cache-memory-bytes", 64 << 20, "--attention-backend", MLA_BACKEND]

    def is_up():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    # The `vllm` program of the CPU build asks for the version of a package named vllm.
    (metadata := folder / "vllm-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    log = folder / "log"
    with running([engine_python().with_name(program), *arguments], log, PYTHONPATH=folder) as server:
        wait_until(is_up, server, log)
        yield
