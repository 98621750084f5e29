"""The multi-token predictor's logits: from our description of it, and from transformers' layers."""

from headrace.backends.placement import PAGE_TOKENS
from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend
from support.families import qwen
from support.forward import runner_on, whole_placement


def reference_predictor_logits(model, tokens):
    """Row i has seen tokens 0 to i + 1, and guesses token i + 2."""
    backend = ReferenceBackend(whole_placement(model, len(tokens), mtp=True))
    stage, lookups = backend.placement.stage, runner_on(backend, model).lookups
    spans = [Span(0, len(tokens) - 1, range(-(-len(tokens) // PAGE_TOKENS)), 0)]
    _, hidden = backend.run(stage.step, spans, lookups(stage.step, tokens[:-1], spans, [tokens]))
    inputs = {stage.mtp_step.input: hidden, **lookups(stage.mtp_step, tokens[1:])}
    return backend.run(stage.mtp_step, spans, inputs)[0]


def expected_predictor_logits(tiny, tokens):
    """transformers skips the predictor, so its weights are loaded as a model of one layer."""
    import torch

    from support.tiny_models import load_transformers
    from support.tiny_safetensors import encoded_entries, write_folder

    if qwen.is_qwen4(tiny.config):
        return qwen.expected_predictor_logits(tiny, tokens)
    weights = {name: tiny.weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    for name, values in tiny.weights.items():
        if name.startswith(("mtp.layers.", "mtp.norm.")):
            weights[name.replace("mtp.", "model.")] = values
    config = tiny.config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    folder = write_folder(tiny.directory / "predictor", config, encoded_entries(weights))

    def norm(inputs, name):
        gain = 1 + torch.from_numpy(tiny.weights[f"mtp.pre_fc_norm_{name}.weight"])
        return torch.rms_norm(inputs, gain.shape, gain, config["rms_norm_eps"])

    with torch.no_grad():
        trunk, ids = tiny.transformers.model, torch.tensor([tokens])
        hidden = trunk(ids[:, :-1], use_cache=False).last_hidden_state
        halves = norm(trunk.embed_tokens(ids[:, 1:]), "embedding"), norm(hidden, "hidden")
        inputs = torch.cat(halves, dim=-1) @ torch.from_numpy(tiny.weights["mtp.fc.weight"]).T
        return load_transformers(folder)(inputs_embeds=inputs, use_cache=False).logits[0].numpy()
