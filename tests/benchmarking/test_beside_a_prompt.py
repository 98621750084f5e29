import asyncio
import shlex
import sys

import pytest

from benchmarks.engine.beside_a_prompt import gaps_beside, serving
from headrace.errors import RequestError
from headrace.measure.gate.client import Completion, ServerError


def test_only_the_gaps_that_overlap_the_prefill_count():
    stream = Completion(sent=0, arrivals=[1, 2, 4, 12, 15, 16, 17])
    assert gaps_beside(stream, Completion(sent=3, ended=13)) == [2, 8, 3]


@pytest.mark.parametrize("arrivals", [[1, 2], [12, 13, 14]], ids=["ended", "not begun"])
def test_a_reply_that_missed_the_prompts_arrival_is_refused(arrivals):
    with pytest.raises(RequestError, match="during the reply"):
        gaps_beside(Completion(sent=0, arrivals=arrivals), Completion(sent=3, ended=13))


def test_a_server_that_does_not_start_is_quoted():
    command = shlex.join(
        [sys.executable, "-c", "import sys; exit(sys.argv[1])", "{model}", "{port}"]
    )

    async def start():
        async with serving(command, "my model.gguf"):
            pass

    with pytest.raises(ServerError, match=r"did not start: my model\.gguf"):
        asyncio.run(start())
