"""Save llama.cpp's logits for some tokens.

With --mtp they are the MTP block's: row i has seen tokens 0 to i + 1, and guesses token i + 2.
"""

import argparse
import ctypes
import sys
from collections.abc import Sequence

import llama_cpp as peer
import numpy as np


def open_context(model: int, kind: int, tokens: int) -> int:
    settings = peer.llama_context_default_params()
    settings.ctx_type, settings.n_threads, settings.n_threads_batch = kind, 1, 1
    settings.n_ctx = settings.n_batch = settings.n_ubatch = tokens
    return peer.llama_init_from_model(model, settings)


def decode(context: int, tokens: list[int], states: Sequence[np.ndarray] = ()) -> None:
    batch = peer.llama_batch_ext_init(context)
    for position, token in enumerate(tokens):
        peer.llama_batch_ext_add_token(batch, 0, token)
        peer.llama_batch_ext_set_pos(batch, position, ctypes.byref(peer.llama_pos(position)))
        peer.llama_batch_ext_set_output_logits(batch, position, True)
    for position, state in enumerate(states):
        row = peer.llama_embd(np.ctypeslib.as_ctypes(state), 1, len(state))
        peer.llama_batch_ext_set_embd_state(batch, position, row)
    if status := peer.llama_process(context, peer.LLAMA_PROCESS_TYPE_DECODE, batch):
        sys.exit(f"llama.cpp failed with status {status}")


def mtp_logits(path: str, tokens: list[int]) -> np.ndarray:
    rows = len(tokens) - 1
    peer.llama_backend_init()
    settings = peer.llama_model_default_params()
    settings.load_mtp = True
    model = peer.llama_model_load_from_file(path.encode(), settings)

    trunk = open_context(model, peer.LLAMA_CONTEXT_TYPE_DEFAULT, rows)
    peer.llama_set_embeddings_nextn(trunk, True, False)
    decode(trunk, tokens[:-1])
    shape = rows, peer.llama_model_n_embd(model)
    states = np.ctypeslib.as_array(peer.llama_get_embeddings_nextn(trunk), shape)

    block = open_context(model, peer.LLAMA_CONTEXT_TYPE_MTP, rows)
    decode(block, tokens[1:], states)
    shape = rows, peer.llama_vocab_n_tokens(peer.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(peer.llama_get_logits(block), shape)


def model_logits(path: str, tokens: list[int]) -> np.ndarray:
    model = peer.Llama(path, n_ctx=len(tokens), logits_all=True, verbose=False)
    model.eval(tokens)
    return model.scores[: len(tokens)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", help="an .npy file to read")
    parser.add_argument("logits", help="an .npy file to write")
    parser.add_argument("--mtp", action="store_true")
    args = parser.parse_args()
    compute = mtp_logits if args.mtp else model_logits
    np.save(args.logits, compute(args.model, np.load(args.tokens).tolist()))
