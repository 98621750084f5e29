"""LoRA adapters, against peft."""

import json
import shutil

import numpy as np
import pytest
from support.adapters import DENSE, adapted_model, gguf_adapter, peft_adapter
from support.families.deepseek import GLM, V2_LITE
from support.forward import cpu_logits, logit_error, median_error, reference_logits
from support.tiny_gguf import fuse
from support.tiny_models import (
    WINDOWED,
    TinyModel,
    load_model,
    random_tokens,
    transformers_logits,
)

from headrace import LLM
from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import read_floats
from headrace.cli.main import main
from headrace.cli.serve_config import read_config
from headrace.errors import InferenceError, ModelError
from headrace.planner import EngineArgs
from headrace.server.launch import ModelArgs
from headrace.server.settings import Settings

TOKENS = random_tokens(24)
BOUND = 0.003
FAMILIES = (
    "llama", "mixtral", "granitemoe", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe",
    "qwen3next", "qwen4exp", "gemma3", "deepseek2",
)  # fmt: skip
# For these, peft takes an MLP's names for the routed experts' too.
MIXERS_ONLY = {
    "deepseek2": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "qwen3next": ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj_ba", "out_proj"],
}
SMALL = {"device": "cpu", "threads": 1, "context": 128, "quiet": True}

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    tiny = TinyModel(tmp_path_factory.mktemp("lora"), "llama")
    tiny.adapter, model = peft_adapter(tiny)
    tiny.expected = transformers_logits(model, TOKENS)
    return tiny


@pytest.fixture
def copy(tuned, tmp_path):
    return shutil.copytree(tuned.adapter, tmp_path / "copy")


def set_in(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_either_adapter_on_either_container_matches_peft(tmp_path, architecture):
    tiny = TinyModel(tmp_path, architecture)
    folder, model = peft_adapter(tiny, target_modules=MIXERS_ONLY.get(architecture, DENSE))
    expected = transformers_logits(model, TOKENS)
    assert median_error(reference_logits(load_model(tiny.gguf), TOKENS), expected) > 30 * BOUND
    for adapter in folder, gguf_adapter(tiny, folder):
        for base in tiny.gguf, tiny.safetensors:
            logits = reference_logits(adapted_model(base, adapter), TOKENS)
            assert logit_error(logits, expected) < BOUND, (adapter.name, base.name)
    assert logit_error(cpu_logits(adapted_model(tiny.gguf, folder), TOKENS), expected) < BOUND


@pytest.mark.parametrize("member", [GLM, V2_LITE], ids=["glm", "v2"])
def test_a_gguf_adapter_fits_each_member_of_a_family_that_gguf_has_one_name_for(tmp_path, member):
    tiny = TinyModel(tmp_path, "deepseek2", **member)
    folder, model = peft_adapter(tiny, target_modules=MIXERS_ONLY["deepseek2"])
    logits = reference_logits(adapted_model(tiny.safetensors, gguf_adapter(tiny, folder)), TOKENS)
    assert logit_error(logits, transformers_logits(model, TOKENS)) < BOUND


@pytest.mark.parametrize("family", WINDOWED)
def test_the_families_with_windows_match_peft(tmp_path, family):
    tiny = TinyModel(tmp_path, family)
    folder, model = peft_adapter(tiny)
    expected = transformers_logits(model, TOKENS)
    assert median_error(cpu_logits(load_model(tiny.gguf), TOKENS), expected) > 0.1
    for base in tiny.gguf, tiny.safetensors:
        assert logit_error(reference_logits(adapted_model(base, folder), TOKENS), expected) < BOUND


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 40},
        {"rank_pattern": {"k_proj": 7, r"1\.mlp.up_proj": 1}, "alpha_pattern": {"v_proj": 11}},
        {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
    ],
    ids=lambda settings: "-".join(map(str, next(iter(settings.items()))))[:20],
)
def test_peft_s_settings_hold_on_fused_matrices(tuned, settings):
    import torch

    if "dtype" in settings:
        settings = {"dtype": getattr(torch, settings["dtype"])}
    folder, model = peft_adapter(tuned, "other", **settings)
    base = tuned.write_gguf("fused.gguf", fuse(tuned.gguf_tensors))
    logits = cpu_logits(adapted_model(base, folder), TOKENS)
    assert logit_error(logits, transformers_logits(model, TOKENS)) < BOUND


def test_on_a_quantised_base_it_is_as_if_merged_into_the_decoded_weights(tmp_path):
    tiny = TinyModel(tmp_path / "floats", "qwen3")
    adapter = gguf_adapter(tiny, peft_adapter(tiny)[0])
    base = TinyModel(tmp_path, "qwen3", QuantType.Q4_0).gguf
    checkpoint = open_checkpoint(base, lora=str(adapter))
    merged = {name: read_floats(tensor) for name, tensor in checkpoint.tensors.items()}
    merged.setdefault("output.weight", merged["token_embd.weight"].copy())
    for module, (a, b, scale) in checkpoint.adapter.updates.items():
        merged[f"{module}.weight"] += scale * read_floats(b) @ read_floats(a)
    expected = reference_logits(load_model(tiny.write_gguf("merged.gguf", merged)), TOKENS)
    assert logit_error(cpu_logits(adapted_model(base, adapter), TOKENS), expected) < 0.05
    assert median_error(cpu_logits(load_model(base), TOKENS), expected) > 0.2


@pytest.mark.parametrize("way", ["lora", "as the model", "beside the weights", "relative base"])
def test_each_way_to_name_an_adapter_applies_it(tuned, copy, tmp_path, way):
    model, more = copy, {}
    if way == "lora":
        model, more = tuned.gguf, {"lora": copy}
    elif way == "beside the weights":
        shutil.copytree(tuned.safetensors, copy, dirs_exist_ok=True)
        set_in(copy, base_model_name_or_path="/nowhere")
    elif way == "relative base":
        shutil.copytree(tuned.safetensors, tmp_path / "base-weights")
        set_in(copy, base_model_name_or_path="base-weights")
    with LLM(model, **more, **SMALL) as llm:
        assert logit_error(llm.logits(TOKENS), tuned.expected) < BOUND


def test_an_adapter_s_own_chat_template_is_used(tuned, copy):
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    with LLM(tuned.gguf, lora=copy, **SMALL) as llm:
        reply = llm.chat([{"role": "user", "content": "abc"}], max_tokens=5)
        assert reply.token_ids == llm.generate("abc!", max_tokens=5).token_ids


def test_the_plan_counts_the_adapter(tuned, capsys):
    def dense(*arguments):
        with pytest.raises(SystemExit):
            main(["plan", *map(str, arguments), "--device=cpu", "--json"])
        return json.loads(capsys.readouterr().out)["ram"]["dense"]

    stored = sum(
        update.a.nbytes + update.b.nbytes
        for update in open_checkpoint(tuned.adapter).adapter.updates.values()
    )
    with_it = dense(tuned.safetensors, "--lora", tuned.adapter)
    assert dense(tuned.adapter) == with_it >= dense(tuned.safetensors) + stored


def test_a_served_model_s_adapter_may_lie_beside_the_file(copy):
    path = copy.parent / "models.toml"
    path.write_text('[[models]]\nmodel = "a"\nlora = "copy"\n[[models]]\nmodel = "b"')
    first, second = read_config(path, ModelArgs("", EngineArgs(), Settings()), None)
    assert (first.engine_args.lora, second.engine_args.lora) == (str(copy), None)


def test_an_adapter_that_is_written_to_stops_the_model(tuned, copy):
    with LLM(tuned.gguf, lora=copy, **SMALL) as llm:
        with (copy / "adapter_model.safetensors").open("ab") as file:
            file.write(b" ")
        with pytest.raises(InferenceError, match=r"adapter_model\.safetensors was changed"):
            llm.logits(TOKENS)


def test_prompts_on_disk_belong_to_one_adapter(tuned, copy, tmp_path):
    def cached(**more):
        options = SMALL | {"context": 1024, "prompt_cache": tmp_path / "prompts"}
        with LLM(tuned.gguf, **options, **more) as llm:
            return llm.generate(random_tokens(600), max_tokens=1).stats.cached_tokens

    assert (cached(), cached(lora=copy)) == (0, 0)
    assert cached(lora=copy) > 0
    set_in(copy, lora_alpha=6)
    assert cached(lora=copy) == 0


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts.down_proj"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"r": 4}, "rank 4"),
        ({"lora_alpha": "5"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_other_variants_and_damaged_settings_are_refused_by_name(tuned, copy, settings, named):
    set_in(copy, **settings)
    with pytest.raises(ModelError, match=named):
        adapted_model(tuned.gguf, copy)


@pytest.mark.parametrize(
    ("module", "halves", "named"),
    [
        ("layers.0.mlp.experts.1.up_proj", "lora_A.weight lora_B.weight", r"experts\.1\.up_proj"),
        ("layers.0.mlp.gate", "lora_A.weight lora_B.weight", r"mlp\.gate"),
        ("layers.9.self_attn.q_proj", "lora_A.weight lora_B.weight", r"layers\.9"),
        ("layers.0.self_attn.q_proj", "lora_A.weight lora_B.weight", "trained on"),
        ("layers.0.self_attn.q_proj", "lora_A.weight", "two matrices"),
        ("embed_tokens", "lora_embedding_A lora_embedding_B", "embed_tokens"),
    ],
)
def test_what_cannot_be_adapted_is_refused_by_name(copy, tmp_path, module, halves, named):
    from safetensors.numpy import save_file

    tiny = TinyModel(tmp_path, "qwen3moe")
    shapes = (3, tiny.config["hidden_size"]), (tiny.config["num_experts"], 3)
    tensors = {
        f"base_model.model.model.{module}.{half}": np.ones(shape, np.float32)
        for half, shape in zip(halves.split(), shapes, strict=False)
    }
    save_file(tensors, copy / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=named):
        adapted_model(tiny.gguf, copy)


def test_the_wrong_file_or_a_second_adapter_is_refused(tuned, copy):
    for model, lora, named in [
        (tuned.gguf, gguf_adapter(tuned, copy, "qwen2"), "architecture 'qwen2'"),
        (tuned.gguf, tuned.gguf, "not a LoRA adapter"),
        (tuned.gguf, tuned.safetensors, "no adapter_config"),
        (tuned.gguf, copy / "absent", "no LoRA adapter at"),
        (tuned.adapter, copy, "only one"),
    ]:
        with pytest.raises(ModelError, match=named):
            adapted_model(model, lora)
    set_in(copy, base_model_name_or_path=str(copy))
    with pytest.raises(ModelError, match="base of the adapter"):
        open_checkpoint(copy)
