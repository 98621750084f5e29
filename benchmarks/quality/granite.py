"""Measure how far Granite's next-token distributions are from those of transformers in float32.

Over the first 512 tokens of prose.txt, it runs the hub's BF16 safetensors and each GGUF given,
and llama.cpp on the same GGUF files. It fails if the mean KL divergence of a 16-bit file is over
0.001, or that of a quantised file is over 1.15 times llama.cpp's.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from headrace import LLM
from headrace.checkpoint import open_checkpoint
from headrace.measure.divergence import kl_divergence

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 512
UNQUANTISED_LIMIT, PEER_RATIO_LIMIT = 0.001, 1.15
HERE = Path(__file__).parent


def transformers_logits(folder: Path, tokens: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def peer_logits(python: str, path: str, tokens: list[int]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "tokens.npy"), Path(folder, "logits.npy")
        np.save(inputs, tokens)
        subprocess.run([python, HERE.parent / "llama/logits.py", path, inputs, outputs], check=True)
        return np.load(outputs)


def report(label: str, logits: np.ndarray, reference: np.ndarray) -> float:
    divergence = np.mean(list(map(kl_divergence, reference, logits)))
    same_top = (logits.argmax(axis=1) == reference.argmax(axis=1)).mean()
    print(f"{label:<56} mean KL {divergence:.6f}  same top token {same_top:.1%}", flush=True)
    return divergence


def is_quantised(model: str) -> bool:
    return any(t.quant_type.block_weights > 1 for t in open_checkpoint(model).tensors.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", nargs="*", help="Granite, converted by llama.cpp's tools")
    parser.add_argument("--llama", metavar="PYTHON", help="a Python that has llama-cpp-python")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--reference", type=Path, help="an .npy file to keep transformers' logits in"
    )
    args = parser.parse_args()
    if not args.llama and any(map(is_quantised, args.gguf)):
        parser.error("a quantised file is judged against llama.cpp, so it needs --llama")

    folder = open_checkpoint(MODEL).folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode((HERE / "prose.txt").read_text()).ids[:TOKENS]
    assert len(tokens) == TOKENS
    if args.reference and args.reference.exists():
        reference = np.load(args.reference)
    else:
        reference = transformers_logits(folder, tokens)
        if args.reference:
            np.save(args.reference, reference)

    failures = []
    for model in MODEL, *args.gguf:
        name, limit = Path(model).name, UNQUANTISED_LIMIT
        with LLM(
            model, device=args.device, threads=args.threads, context=2 * TOKENS, quiet=True
        ) as llm:
            divergence = report(f"Headrace  {name}", llm.logits(tokens), reference)
        if args.llama and model != MODEL:
            peer = report(f"llama.cpp {name}", peer_logits(args.llama, model, tokens), reference)
            limit = PEER_RATIO_LIMIT * peer if is_quantised(model) else limit
        if not divergence <= limit:
            failures.append(f"{name} is over its limit of {limit:.6f}")
    print("\n".join(failures) or "Every model is within its limit.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
