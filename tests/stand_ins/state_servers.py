"""Stand-ins for vLLM and SGLang, written from their source, with transformers' states behind them."""

import base64
import copy
import fcntl
import json
import threading
import time
import uuid
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file


class StandIn:
    """`start` takes the command that capture prints. `faults` names what goes wrong in the next requests."""

    def __init__(self, model):
        # A copy: a request that has timed out may still be running, with hooks, while a test uses the model.
        self.model, self.faults = copy.deepcopy(model), deque()
        self.requests = self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        self.lengths = []  # of the prompts that it has answered

    @torch.no_grad()
    def streams(self, tokens):
        """What enters each layer, and last what enters the final norm."""
        body, seen = self.model.model, []
        with self.lock:
            hooks = [
                m.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
                for m in (*body.layers, body.norm)
            ]
            body(torch.tensor([tokens]))
            for hook in hooks:
                hook.remove()
        return seen

    def states(self, tokens, layers, fault):
        self.lengths.append(len(tokens))
        states = torch.stack(self.streams(tokens), 1)[:, layers]
        if fault == "nan":
            states[2, 0, 0] = torch.nan
        return states[4:].contiguous() if fault == "prefix cache" else states

    def post(self, path, body):
        with self.lock:
            fault = self.faults.popleft() if self.faults else None
            self.requests, self.in_flight = self.requests + 1, self.in_flight + 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            time.sleep(1.5 if fault == "slow" else 0.02)
            if isinstance(fault, int):
                return fault, {"error": "not now"}
            return (200, self.answer(body, fault)) if path == self.path else (404, {})
        finally:
            with self.lock:
                self.in_flight -= 1

    def info(self):
        return {}


class Vllm(StandIn):
    path = "/v1/completions"

    def start(self, command):
        assert "--no-enable-prefix-caching" in command
        speculation, transfer = (
            json.loads(command[command.index(flag) + 1])
            for flag in ("--speculative-config", "--kv-transfer-config")
        )
        self.layers = speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
        self.folder = Path(transfer["kv_connector_extra_config"]["shared_storage_path"])
        self.names = command[command.index("--served-model-name") + 1 :][:2]

    def info(self):
        return {"data": [{"id": name} for name in self.names]}

    def answer(self, body, fault):
        """The reply leaves while the lock is held and the file holds rubbish."""
        tokens, path = body["prompt"], self.folder / f"cmpl-{uuid.uuid4().hex}.safetensors"
        reply = {"kv_transfer_params": None if fault == "no states" else {"hidden_states_path": str(path)}}
        if fault in ("no states", "other machine"):
            return reply
        tensors = {
            "hidden_states": self.states(tokens, self.layers, fault),
            "token_ids": torch.tensor(tokens[::-1] if fault == "other tokens" else tokens),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        held = Path(f"{path}.lock").open("w")  # noqa: SIM115 (the writer closes it)
        fcntl.flock(held, fcntl.LOCK_EX)
        save_file({name: torch.zeros_like(tensor) for name, tensor in tensors.items()}, path)

        def write():
            with held, suppress(FileNotFoundError):
                path.unlink() if fault == "failed write" else save_file(tensors, path)

        threading.Timer(0.05, write).start()
        return reply


class VllmWithImages(Vllm):
    """`expand(ids, files)` gives the ids that a request becomes, and `states_of` their streams."""

    def __init__(self, expand, states_of):
        super().__init__(None)
        self.expand, self.states_of = expand, states_of
        self.files = threading.local()

    def start(self, command):
        super().start(command)
        self.takes_images = "--enable-scale-out" in command

    def post(self, path, body):
        self.files.now = []
        if path == "/inference/v1/generate":
            if not self.takes_images:
                return 403, {"error": "scale-out endpoints are disabled"}
            assert {part["type"] for part in body["content_parts"]} == {"image_url"}
            self.files.now = [base64.b64decode(part["url"].split(",")[1]) for part in body["content_parts"]]
            path, body = self.path, {"prompt": self.expand(body["token_ids"], self.files.now)}
        return super().post(path, body)

    def streams(self, tokens):
        with self.lock:
            return self.states_of(tokens, self.files.now)


class Sglang(StandIn):
    path = "/generate"

    def start(self, command):
        assert "--disable-radix-cache" in command
        rest = command[command.index("--return-aux-hidden-state-layer-ids") + 1 :]
        self.layers = [int(word) for word in rest[: next(i for i, word in enumerate(rest) if "--" in word)]]
        assert max(self.layers) < self.model.config.num_hidden_layers

    def info(self):
        return {"return_aux_hidden_state_layer_ids": self.layers}

    def answer(self, body, fault):
        tokens = body["input_ids"]
        layers = [layer + 1 for layer in self.layers] if self.layers[0] == 1 else self.layers
        rows = self.states(tokens, layers, fault).flatten(1).tolist()
        details = {"prompt_tokens": len(tokens)}
        if body["return_hidden_states"] is True and fault != "no states":
            passes = [[[None if value != value else value for value in row] for row in rows]]
            details["hidden_states"] = passes[: body["sampling_params"]["max_new_tokens"]]
        return {"meta_info": details, "prompt_token_ids": tokens[::-1] if fault == "other tokens" else tokens}


@contextmanager
def serving(stand_in):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, stand_in.info())

        def do_POST(self):
            self.reply(
                *stand_in.post(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )

        def reply(self, status, content):
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
