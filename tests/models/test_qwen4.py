"""What Qwen3-Next and Qwen4 add to Qwen3.5, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
from support.cpu import cpu_backend
from support.engines import ask, ask_all, reference_runner
from support.forward import (
    cpu_logits,
    logit_error,
    median_error,
    prefill,
    prefill_then_decode,
    reference_logits,
    runner_on,
    span_of,
    step,
    whole_placement,
)
from support.predictor import expected_predictor_logits, reference_predictor_logits
from support.random_tensors import encode_floats
from support.tiny_gguf import write_gguf
from support.tiny_models import CONTAINERS, TinyModel, load_model, random_tokens
from support.tiny_safetensors import encoded_entries, float_entry, write_folder

from headrace import LLM
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import decode
from headrace.engine import Engine
from headrace.engine.requests import Request
from headrace.errors import ModelError
from headrace.layers.ngrams import Convolution, NgramEmbedding
from headrace.layers.ops import GatedDeltaNet
from headrace.layers.sparse import Indexer

EOS, TOLERANCE = 259, 5e-4
# Attention is dense up to 35 tokens. N-grams start anew after each EOS.
TOKENS = [*random_tokens(50), EOS, 7, EOS, EOS, *random_tokens(86, 1)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4")
    return TinyModel(folder, "qwen4exp", indexer_budget=32, mtp_num_hidden_layers=1)


@pytest.fixture(scope="module")
def expected(tiny):
    return tiny.expected_logits(TOKENS)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("logits", [reference_logits, cpu_logits])
def test_sparse_attention_and_ngrams_match_transformers(tiny, expected, container, logits):
    found = logits(load_model(tiny.path(container)), TOKENS, chunk=33)
    assert logit_error(found, expected) < 2 * TOLERANCE
    assert logit_error(found[50:57], expected[50:57]) < 2 * TOLERANCE


def test_a_batch_of_a_long_and_a_short_sequence_takes_drafts_back(tiny, expected):
    """The rejected tokens finish a block, and reach the convolution's state."""
    model = load_model(tiny.gguf)
    with cpu_backend(whole_placement(model, 192, sequences=2, state_slots=6)) as backend:
        runner, texts = runner_on(backend, model), [TOKENS, TOKENS]
        prefill(runner, TOKENS[:125])
        step(
            runner,
            [span_of(runner, 0, 125, 4, trail=(2, 3, 4, 5))],
            [TOKENS[125], 1, 2, 3],
            texts[:1],
        )
        runner.states.copy(2, 0)
        spans = [span_of(runner, 0, 126, 12), span_of(runner, 1, 0, 4)]
        logits = step(runner, spans, TOKENS[126:138] + TOKENS[:4], texts)
    assert logit_error(logits, expected[[*range(126, 138), *range(4)]]) < 2 * TOLERANCE


@pytest.mark.parametrize(
    ("kv_type", "block", "ties"), [("q8", 4, False), ("f16", 1, True), ("f16", 16, False)]
)
def test_the_cpu_chooses_and_gathers_the_references_blocks(tmp_path, kv_type, block, ties):
    tiny = TinyModel(tmp_path, "qwen4exp", indexer_budget=80, indexer_compress_ratio=block)
    if ties:
        tiny.weights["model.layers.1.self_attn.indexer.q_layernorm.weight"][:] = -1
    model = load_model(tiny.gguf)
    with cpu_backend(whole_placement(model, len(TOKENS), kv_type=kv_type), threads=3) as backend:
        logits = prefill_then_decode(runner_on(backend, model), TOKENS, 20)
    expected = reference_logits(model, TOKENS, kv_type=kv_type)
    for rows in slice(100, 120), slice(120, None):
        assert logit_error(logits[rows], expected[rows]) < 2 * TOLERANCE


def other_multipliers(op):
    constants = op.constants()
    return lambda: constants._replace(multipliers=constants.multipliers[::-1])


@pytest.mark.parametrize(
    ("kind", "field", "broken", "rows"),
    [
        (Indexer, "top_blocks", lambda op: 64, slice(70, None)),
        (Indexer, "rope", lambda op: replace(op.rope, frequencies=()), slice(70, None)),
        (Indexer, "key_norm", lambda op: replace(op.key_norm, offset=-1.0), slice(70, None)),
        (NgramEmbedding, "constants", other_multipliers, slice(None)),
        (NgramEmbedding, "separator", lambda op: 7, slice(51, 56)),
        (Convolution, "dilation", lambda op: 1, slice(None)),
        (GatedDeltaNet, "sigmoid_gate", lambda op: False, slice(None)),
    ],
    ids=["dense", "unrotated", "index norm", "hash", "separator", "undilated", "silu gate"],
)
def test_each_piece_matters(tiny, expected, kind, field, broken, rows):
    model = load_model(tiny.gguf)
    (op,) = (op for op in model.stages()[0].ops if isinstance(op, kind))
    object.__setattr__(op, field, broken(op))
    if kind is Convolution:
        op.cache.__dict__["shapes"] = ((op.reach, op.width()),)
    assert median_error(reference_logits(model, TOKENS)[rows], expected[rows]) > 0.03


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_mtp_block_matches_transformers(tiny, container):
    guesses = reference_predictor_logits(load_model(tiny.path(container)), TOKENS)
    assert logit_error(guesses, expected_predictor_logits(tiny, TOKENS)) < 2 * TOLERANCE


def test_the_mtp_block_may_be_a_file_beside_the_model(tiny, tmp_path):
    """As it is published: in a folder of its own, beside those of the quantisations."""
    for folder in "Q8_0", "MTP":
        (tmp_path / folder).mkdir()
    block = {name: each for name, each in tiny.gguf_tensors.items() if name.startswith("blk.2.")}
    trunk = {name: each for name, each in tiny.gguf_tensors.items() if name not in block}
    config = tiny.config | {"mtp_num_hidden_layers": 0}
    path = write_gguf(tmp_path / "Q8_0" / "model-Q8_0.gguf", "qwen4exp", config, trunk)
    (tmp_path / "mtp-damaged.gguf").write_bytes(b"GGUF")
    write_gguf(tmp_path / "mtp-other.gguf", "qwen4exp", tiny.config | {"hidden_size": 64}, block)
    assert load_model(path).mtp is None
    write_gguf(tmp_path / "MTP" / "mtp-model.gguf", "qwen4exp", tiny.config, block)
    found, whole = (
        reference_predictor_logits(load_model(p), TOKENS[:9]) for p in (path, tiny.gguf)
    )
    np.testing.assert_array_equal(found, whole)
    with LLM(path, device="cpu", threads=1, context=64, speculate="mtp") as llm:
        assert llm.generate(TOKENS[:9], max_tokens=4, ignore_eos=True).stats.drafted_tokens


def test_a_gguf_file_whose_converter_lost_the_size_of_a_block(tiny, expected):
    def edit(writer):
        writer.add_array("qwen4exp.attention.compress_ratios", [0, 0, 0])

    logits = reference_logits(load_model(tiny.write_gguf("zeros.gguf", edit=edit)), TOKENS)
    assert logit_error(logits, expected) < 2 * TOLERANCE


def test_requests_in_a_batch_and_from_the_prefix_cache_hash_their_own_tokens(tiny, expected):
    def request(start, end, **options):
        forced = TOKENS[start:end]
        return Request(
            TOKENS[:start], max_tokens=end - start, forced=forced, keep_logits=True, **options
        )

    runner = reference_runner(load_model(tiny.gguf), 1, context=256, chunk=16, pass_tokens=32)
    with Engine(runner) as engine:
        answers = ask_all(engine, [request(60, 75, reuse=False), request(3, 20, reuse=False)])
        ask(engine, Request([*TOKENS[:70], *TOKENS[:9]], max_tokens=1, snapshots=[67]))
        answers.append(ask(engine, request(90, 100)))
    assert answers[-1].stats.cached_tokens == 67
    logits = np.array([token.logits for answer in answers for token in answer.tokens])
    assert logit_error(logits, expected[np.r_[59:74, 2:19, 89:99]]) < 2 * TOLERANCE


def test_drafts_change_no_reply(tiny):
    replies = []
    for mode in "off", "mtp":
        with LLM(tiny.safetensors, device="cpu", threads=1, context=256, speculate=mode) as llm:
            replies.append(llm.generate(TOKENS[:60], max_tokens=24, ignore_eos=True))
    assert replies[1].token_ids == replies[0].token_ids
    assert replies[1].stats.drafted_tokens > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen4_moe_text", "hc_count": 3, "ngram_size": 2, "norm_topk_prob": False},
        {"model_type": "qwen4_text", "output_gate_type": None, "indexer_compress_ratio": 2},
    ],
    ids=["moe", "dense"],
)
def test_qwen4(tmp_path, settings):
    if settings["model_type"] == "qwen4_text":
        settings = settings | {"num_experts": 0, "ple_layer_ids": None}
    tiny = TinyModel(tmp_path, "qwen4exp", indexer_budget=32, **settings)
    model, expected = load_model(tiny.safetensors), tiny.expected_logits(TOKENS[:80])
    assert logit_error(cpu_logits(model, TOKENS[:80]), expected) < 2 * TOLERANCE


@pytest.mark.parametrize("logits", [reference_logits, cpu_logits])
def test_an_fp8_tables_shards_share_one_scale(tiny, tmp_path, logits):
    plain, rng = encoded_entries(tiny.weights), np.random.default_rng(0)
    narrow = plain | {
        "model.layers.0.ple.ple_embedding.ngram_embedding.weight_scale": float_entry([0.5])
    }
    for name, (_, shape, _) in plain.items():
        if ".shard_" in name:
            codes = rng.integers(0, 0x50, shape, np.uint8)
            narrow[name] = "F8_E4M3", shape, codes
            plain[name] = (
                "F32",
                shape,
                encode_floats(decode(codes, QuantType.FP8) / 2, QuantType.F32),
            )
    folders = (
        write_folder(tmp_path / "a", tiny.config, plain),
        write_folder(tmp_path / "b", tiny.config, narrow),
    )
    np.testing.assert_array_equal(*(logits(load_model(each), TOKENS[:8]) for each in folders))


def test_hash_constants_are_not_read_until_a_lookup_and_are_then_checked(tiny):
    name = "model.layers.0.ple.ple_embedding.ngram_heads_offsets"
    model = load_model(tiny.write_safetensors("far", tiny.weights | {name: tiny.weights[name] * 9}))
    with pytest.raises(ModelError, match="n-gram heads lie outside their table"):
        reference_logits(model, TOKENS[:4])
    with pytest.raises(ModelError, match=r"needs 4 64-bit integers in .*ngram_heads_offsets"):
        load_model(tiny.write_safetensors("floats", tiny.weights | {name: np.zeros(4, np.float32)}))


def test_qwen3_next_with_its_older_gguf_layout_and_its_mtp_block(tmp_path):
    tiny = TinyModel(tmp_path, "qwen3next", num_hidden_layers=2, mtp_num_hidden_layers=1)
    tensors = tiny.gguf_tensors
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = tiny.weights["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    expected = expected_predictor_logits(tiny, TOKENS[:40])
    for path in tiny.write_gguf("older.gguf", tensors), tiny.safetensors:
        guesses = reference_predictor_logits(load_model(path), TOKENS[:40])
        assert logit_error(guesses, expected) < TOLERANCE
