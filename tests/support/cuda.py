"""Running a model on the CUDA backend, with the CPU backend ahead of it."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.cuda.backend import CudaBackend
from headrace.backends.cuda.devices import SelfBinding
from headrace.backends.cuda.loaded import footprint
from headrace.backends.cuda.offload.prefetch import staging_bytes
from headrace.backends.cuda.offload.slot_layout import full_bytes, least_bytes
from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.checkpoint.quant_types import QuantType
from headrace.engine.model_runner import ModelRunner
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.experts.store import ExpertStore
from headrace.planner.needs import experts_of
from support.tiny_models import TinyModel, load_model, quick_model


@contextmanager
def gpu_runner(
    model, device, *, slots=1.0, ram="all", host_layers=0, cpu_share=0.0, context=192, chunk=80,
    sequences=3, kv_type="f16", mtp=False, layer_buffers=0, encoder=None, cuts=(),
    spare_pages=False, **options,
):  # fmt: skip
    """`slots` goes from 0, one token's experts, to 1, all resident. `ram` is "all", "least" or a
    share of the experts. With `cuts`, `device` is a list of one more. Only with `spare_pages`
    do KV pages add to the slots."""
    pages = sequences * -(-context // PAGE_TOKENS)
    step_rows = max(4, sequences)
    capacity = Capacity(
        context,
        pages,
        sequences + 4,
        sequences,
        step_rows,
        chunk,
        context,
        kv_type,
        ram_state_slots=2,
    )

    first, *rest = (Placement(s, capacity) for s in model.stages(host_layers, *cuts, mtp=mtp))
    if layer_buffers:
        rest[0] = replace(rest[0], streamed=first.stage.layers, layer_buffers=layer_buffers)
    with ExitStack() as opened:
        store = None
        if experts := experts_of(first):
            store = ExpertStore(experts, full_slot_bytes(experts))
            opened.callback(store.close)
        host = opened.enter_context(closing(CpuBackend(first, store, 1)))
        gpus, share = [], {"all": 1, "least": 0}.get(ram, ram)
        for placement, own in zip(
            rest, map(SelfBinding, device) if cuts else [device], strict=True
        ):
            experts = experts_of(placement)
            gpu = CudaBackend(
                _with_slots(placement, slots, ram),
                max(int(share * full_slot_bytes(experts)), least_slot_bytes(experts, 2)),
                threads=1,
                cpu_share=cpu_share,
                cpu=host,
                device=own,
                **options,
            )
            gpus.append(opened.enter_context(closing(gpu)))
        runner = ModelRunner(
            model,
            capacity,
            host,
            *gpus,
            host_layers=host_layers,
            cuts=cuts,
            mtp=mtp,
            tiers=gpus,
            encoder=encoder,
        )
        for gpu in gpus:
            gpu.prepare()
            if gpu.slots and not spare_pages:
                gpu.slots.take_pages(range(pages))
        yield runner


def _with_slots(placement, slots, ram):
    needs, moes = footprint(placement), placement.moes
    least = needs.full_slot_bytes - full_bytes(moes) + least_bytes(moes)
    if slots and ram != "least" and least + staging_bytes(moes) < needs.full_slot_bytes:
        least += staging_bytes(moes)
    return replace(placement, slot_bytes=least + int(slots * (needs.full_slot_bytes - least)))


def put(arena, array):
    address = arena.take(array.nbytes)
    arena.device.upload(address, array)
    return address


def small_mixture(directory, quant_type=QuantType.Q8_0, layers=3, width=32, **more):
    """Quick enough to emulate many times over."""
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": width,
    }
    return TinyModel(directory, "granitemoe", quant_type, **sizes, **more)


def mixed_sizes(directory, layers):
    """Odd layers have smaller experts. Each part takes several segments, and ends in padding."""
    names = (
        f"blk.{i}.ffn_{part}_exps.weight" for i in range(1, layers, 2) for part in ("up", "down")
    )
    tiny = small_mixture(directory, layers=layers, width=96)
    return load_model(
        tiny.write_gguf("mixed.gguf", exceptions=dict.fromkeys(names, QuantType.Q4_0))
    )


def wide_model(directory, quant_type, experts=32):
    """One delta-rule and one attention layer with Qwen3.6-35B-A3B's head and expert sizes."""
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    return load_model(quick_model(directory, "qwen35moe", quant_type, **sizes))
