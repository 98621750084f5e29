"""Qwen3.8-2.4T-A95B UD-Q1_0's layout, as a sparse file, against the published file's census."""

from collections import Counter

from support.synthetic import hollow

from headrace.checkpoint import open_checkpoint
from headrace.models import build_model


def test_ten_shards_of_512_experts(tmp_path):
    hollow(tmp_path, "2.4t", "--mtp", "--shards=10")
    checkpoint = open_checkpoint(tmp_path / "model-00007-of-00010.gguf")
    census = Counter(tensor.quant_type.name for tensor in checkpoint.tensors.values())
    assert census == {
        "IQ1_XXXS": 276,
        "Q2_K": 3,
        "Q5_K": 420,
        "Q6_K": 162,
        "Q4_K": 2,
        "Q8_0": 1,
        "F32": 838,
    }
    assert {tensor.data.path for tensor in checkpoint.tensors.values()} == set(checkpoint.files[1:])

    model = build_model(checkpoint)
    moe = model.layers[-1].moes[0]
    assert (len(model.layers), len(moe.experts), moe.top_k) == (92, 512, 10)
    assert model.stages(mtp=True)[0].moes[-1].layer == 92
    stacked, last = (
        checkpoint.tensors["blk.91.ffn_down_exps.weight"].data,
        moe.experts.down[511].data,
    )
    assert last.nbytes == 2_490_368
    assert last.offset + last.nbytes == stacked.offset + stacked.nbytes
