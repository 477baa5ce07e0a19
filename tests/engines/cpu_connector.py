"""Runs inside vLLM. Its stock connector copies states through CUDA; on a CPU only that is replaced."""

import os

import torch
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as stock


class _Finished:
    def query(self):
        return True


class CpuConnector(stock.ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending):
        slots = torch.tensor(pending.block_ids)[:, None] * self._block_size + torch.arange(self._block_size)
        states = stock.extract_from_kv_cache(self._kv_cache, slots.flatten(), len(pending.token_ids))
        save_file({"hidden_states": states.contiguous(), "token_ids": pending.token_ids}, pending.filename)
        os.close(self._lock_fds.pop(pending.req_id))
        self._req_copy_events[pending.req_id] = _Finished()
