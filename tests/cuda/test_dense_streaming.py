"""The CPU's layers on the GPU for a prompt, and back on the CPU for its steps."""

from unittest.mock import Mock

import pytest
from support.cuda import gpu_runner
from support.forward import logit_error, prefill, reference_logits, span_of, step
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.cpu.backend import CpuPrefill
from headrace.checkpoint.quant_types import QuantType

SIZES = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("architecture", "options", "kv_type", "buffers"),
    [
        ("qwen35", {}, "f16", 1),
        ("qwen35", {}, "f16", 2),
        ("gemma3", {"sliding_window_pattern": 2}, "q8", 2),
    ],
)
def test_a_streamed_pass_continues_from_the_cpu_and_leaves_it_every_cache(
    new_device, tmp_path, monkeypatch, architecture, options, kv_type, buffers
):
    model = load_model(TinyModel(tmp_path, architecture, QuantType.Q8_0, **SIZES, **options).gguf)
    assert len({type(cache) for layer in model.layers[:2] for cache in layer.caches}) == 2
    tokens = random_tokens(101)
    expected = reference_logits(model, tokens, kv_type=kv_type)
    sizes = {"context": 128, "chunk": 50, "sequences": 1, "kv_type": kv_type}
    with gpu_runner(model, new_device(), host_layers=3, layer_buffers=buffers, **sizes) as runner:
        with pytest.raises(InterruptedError):  # a pass cancelled after two layers leaves nothing
            prefill(runner, tokens[:60:-1], between=Mock(side_effect=[None, InterruptedError]))
        assert logit_error(prefill(runner, tokens[:20]), expected[:20]) < 0.03
        monkeypatch.delattr(CpuPrefill, "run")
        logits = prefill(runner, tokens[20:100], start=20, snapshots=[(90, 3)])
        assert logit_error(logits, expected[20:100]) < 0.03
        for at in 100, 90:
            logits = step(runner, [span_of(runner, 0, at, 1)], [tokens[at]])
            assert logit_error(logits, expected[at : at + 1]) < 0.03
            runner.states.copy(3, 0)
