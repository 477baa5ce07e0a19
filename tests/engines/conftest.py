import json

import pytest

from tests.engines.ours import NEW_TOKENS, prompt_ids
from tests.engines.processes import case_runner
from tests.engines.vllm_drafting import printed_command
from tests.engines.vllm_server import MLA_BACKEND


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with case_runner("run_vllm.py", tmp_path_factory.mktemp("vllm")) as run:

        def serve(case):
            prompts = prompt_ids(case)
            speculation = json.loads(printed_command(case)[-1])
            return run(
                target=case.target,
                speculative_config=speculation,
                prompts=prompts,
                max_tokens=NEW_TOKENS,
                backend=MLA_BACKEND,
            )

        yield serve
