import subprocess
import sys

from support.tiny_models import quick_model

FORKS = """
import os, sys
from headrace import LLM, InferenceError

llm = LLM(sys.argv[1], device="cpu", threads=2, context=128, quiet=True)
before = llm.generate([1, 2, 3], max_tokens=4, temperature=0).token_ids
if os.fork() == 0:
    try:
        llm.generate([1, 2, 3], max_tokens=4)
    except InferenceError as error:
        print(error)
    llm.close()
    del llm
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
print(llm.generate([1, 2, 3], max_tokens=4, temperature=0).token_ids == before)
"""


def test_a_forked_child_is_refused_and_leaves_its_parent_whole(tmp_path):
    command = [sys.executable, "-c", FORKS, quick_model(tmp_path, "qwen3moe")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    refusal, *rest = done.stdout.splitlines()
    assert "after a fork" in refusal and rest == ["7", "True"]
