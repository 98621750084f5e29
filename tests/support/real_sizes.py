"""The widths of real models, for those that tests make small in other ways."""

import numpy as np

from headrace.checkpoint.quant_types import QuantType
from headrace.layers.caches import Latent
from headrace.layers.latent import HeadMatrices, LatentAttention
from headrace.layers.ops import Embedding, Linear, RMSNorm, RoPE
from headrace.models.model import Model
from support.families.windowed import SLIDING
from support.random_tensors import TensorFile

# Heads, the latent's rank, and the widths of a head's plain key, rotary key and value.
GLM, DEEPSEEK = (20, 512, 192, 64, 256), (128, 512, 128, 64, 128)
# Its sizes of heads and rows, with fewer of the parts that other tests cover.
FLASH_NEXT = {
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 3,
    "moe_intermediate_size": 640,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "ple_embed_dim": 640,
}
# With fewer layers and experts.
REAL_SIZES = {
    "gemma4": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "moe_intermediate_size": 704,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 128,
    },
    "gpt-oss": {
        "layer_types": [SLIDING],
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    },
}


def latent_model(folder, sizes, quant_type=QuantType.F16, scaling=None, joined=True):
    """Attention alone, on inputs that are looked up. Its rotary keys dwarf its latents."""
    heads, rank, plain, rotary, values = sizes
    file = TensorFile(folder / "weights")
    if joined:
        both = file.matrix(heads * (plain + values), rank, quant_type, scaling=scaling, std=0.5)
        absorb = HeadMatrices(both, heads, range(plain), transposed=True)
        expand = HeadMatrices(both, heads, range(plain, plain + values))
    else:
        keys = file.matrix(heads * rank, plain, quant_type, std=0.5)
        absorb = HeadMatrices(keys, heads, range(rank))
        expand = HeadMatrices(file.matrix(heads * values, rank, quant_type), heads, range(values))
    size = 2 * rank**-0.5
    norm = RMSNorm(file.vector(rank, size, size / 5), 0.3)
    rope = RoPE(tuple(0.75 ** np.arange(rotary // 2)), interleaved=joined, gain=1.1)
    op = LatentAttention(
        Latent(rank, rotary), absorb, expand, norm, rope, 2 / (plain + rotary) ** 0.5
    )
    widths = heads * (plain + rotary), rank + rotary
    h = op(*(Embedding(file.matrix(256, width, QuantType.F16, std=1))() for width in widths))
    return Model("test", 4096, (h,), Linear(file.matrix(64, h.width, QuantType.F16))(h))
