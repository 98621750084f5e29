"""MLPs: dense, routed, and computed for a GPU."""

import ctypes
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support.cpu import cpu_backend, expert_sets, forward, place

from headrace.backends.cpu.assist import ExpertAssistant
from headrace.backends.cuda.offload.slot_layout import MOST_PARTS
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import read_bytes
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.experts.store import ExpertStore
from headrace.layers.ops import GEGLU, MLP, Activation, Linear, MoE, RMSNorm, Router
from headrace.layers.values import Add

HIDDEN = 64


def unit(tensors, width, quant_type=QuantType.F32):
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    return MLP(*(Linear(tensors.matrix(*shape, quant_type)) for shape in shapes))


def moe(tensors, quant_type=QuantType.F32):
    return MoE(
        layer=3,
        router=Router(Linear(tensors.matrix(9, HIDDEN)), top_k=3),
        experts=tensors.experts(9, HIDDEN, 32, quant_type),
        shared=unit(tensors, 96),
        shared_gate=Linear(tensors.matrix(1, HIDDEN)),
    )


def biases(tensors):
    return (tensors.floats(np.random.default_rng(0).standard_normal((9, 2 * 32 + HIDDEN))),)


@pytest.fixture
def norm(tensors):
    return RMSNorm(tensors.vector(HIDDEN), 1e-6)


def in_a_layer(op, norm, rows=64):
    return place(lambda h: Add(0.5)(h, op(norm(h))), HIDDEN, rows)


def added(backend, rows):
    hidden = np.random.default_rng(rows).standard_normal((rows, HIDDEN), np.float32)
    return forward(backend, hidden) - hidden


@pytest.fixture
def assert_matches_reference(norm):
    def check(op, tolerance, row_counts=(1, 9)):
        """Fused with the norm and the sum around it, and alone."""
        most = max(row_counts)
        for placement in in_a_layer(op, norm, most), place(op, HIDDEN, most):
            with cpu_backend(placement) as cpu:
                for rows in row_counts:
                    expected = added(ReferenceBackend(placement), rows)
                    assert np.abs(added(cpu, rows) - expected).max() < tolerance * expected.std()

    return check


def test_mlp(variant, tensors, assert_matches_reference):
    plain = unit(tensors, 72)
    assert_matches_reference(plain, 1e-4, (1, 9, 600))
    biased = (replace(part, bias=tensors.vector(part.width())) for part in plain.linears)
    assert_matches_reference(MLP(*biased, GEGLU), 1e-4)


def test_moe_with_more_uses_than_fit_one_batch(variant, tensors, assert_matches_reference):
    assert_matches_reference(moe(tensors), 1e-4, (1, 9, 900))


def test_moe_options(variant, tensors, assert_matches_reference):
    usual = moe(tensors)
    for changes in [
        {"router": replace(usual.router, renormalise=False)},
        {"shared_gate": None, "activation": GEGLU},
        {"shared": None, "shared_gate": None},
        {"biases": biases(tensors), "activation": Activation("swiglu_oai", alternating=True)},
    ]:
        assert_matches_reference(replace(usual, **changes), 1e-4)


@pytest.mark.parametrize("quant_type", [QuantType.Q5_1, QuantType.FP8, QuantType.NVFP4])
def test_moe_of_quantised_experts(variant, tensors, quant_type, assert_matches_reference):
    assert_matches_reference(moe(tensors, quant_type), 0.08)


def test_a_quantised_shared_expert_loses_almost_nothing_to_rounding(
    variant, tensors, assert_matches_reference
):
    shared = unit(tensors, 96, QuantType.Q8_0)
    assert_matches_reference(replace(moe(tensors), shared=shared), 1e-3, (1, 9, 600))
    mixed = replace(shared, up=Linear(tensors.matrix(96, HIDDEN), tensors.vector(96)))
    mixed = replace(mixed, gate=replace(mixed.gate, bias=tensors.vector(96)))
    assert_matches_reference(replace(moe(tensors), shared=mixed), 1e-3)


def test_router_ties_go_to_the_lower_ids(tensors, assert_matches_reference):
    block = replace(moe(tensors), router=Router(Linear(tensors.floats(np.zeros((9, HIDDEN)))), 3))
    assert_matches_reference(block, 1e-4)


class ShuffledStore:
    """Hands over a mapped store's experts in random groups and a random order."""

    mapped = True

    def __init__(self, store):
        self.store = store
        self.rng = np.random.default_rng(0)

    def fetch(self, layer, experts, heat, clock):
        order = self.rng.permutation(len(experts)).astype(np.int32)
        for group in np.split(order, np.sort(self.rng.integers(0, len(order), 3))):
            yield group, self.store.addresses(layer)[experts[group]]


@pytest.mark.parametrize("rows", [1, 5, 900])
def test_threads_slots_and_the_order_of_arrival_change_no_bit(variant, tensors, norm, rows):
    placement = in_a_layer(moe(tensors, QuantType.Q4_0), norm, rows)
    layers = expert_sets(placement)
    with (
        closing(ExpertStore(layers, full_slot_bytes(layers))) as resident,
        closing(ExpertStore(layers, least_slot_bytes(layers, 1))) as smallest,
    ):
        results = []
        for threads, store in [(1, resident), (2, smallest), (5, ShuffledStore(resident))]:
            with cpu_backend(placement, threads, store) as cpu:
                results.append(added(cpu, rows).tobytes())
    assert len(set(results)) == 1


def test_a_batch_beyond_the_planned_workspace_is_refused(tensors):
    block = moe(tensors)
    with cpu_backend(place(block, HIDDEN)) as cpu, pytest.raises(ValueError, match="workspace"):
        added(cpu, 65)


def call_computer(capsule, layer, *arrays):
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
        capsule, b"headrace.ExpertComputer"
    )
    context, function = (pointer * 2).from_address(address)
    apply = ctypes.CFUNCTYPE(None, pointer, integer, pointer, integer, *[pointer] * 3)(function)
    assists, *others = (array.ctypes.data for array in arrays)
    apply(context, layer, assists, len(arrays[0]), *others)


@pytest.mark.parametrize(
    ("quant_type", "tolerance"), [(QuantType.BF16, 1e-4), (QuantType.NVFP4, 0.1)]
)
@pytest.mark.parametrize("experts", [[4, 1, 4, 8, 4], [4, 1, 4, 8, 4, 0, 7] * 40], ids=len)
def test_the_assistant_writes_each_assists_row(variant, tensors, quant_type, tolerance, experts):
    block, count = replace(moe(tensors, quant_type), biases=biases(tensors)), len(experts)
    *output_rows, unused_row = np.random.default_rng(0).permutation(count + 1)
    assists = np.int32([*zip(experts, np.arange(count) % 3, output_rows, strict=True)])
    stored = [[read_bytes(part) for part in block.experts.parts(e)] for e in assists[:, 0]]
    parts = np.zeros((len(assists), MOST_PARTS), np.uint64)
    parts[:, : len(stored[0])] = [[part.ctypes.data for part in expert] for expert in stored]
    inputs = np.random.default_rng(0).standard_normal((3, HIDDEN)).astype(np.float16)
    outputs = np.full((count + 1, HIDDEN), 7, np.float32)
    with closing(ExpertAssistant([block], 2)) as assistant:
        call_computer(assistant.capsule, block.layer, assists, parts, inputs, outputs)

    reference = ReferenceBackend(place(block, HIDDEN)).ops
    for expert, input_row, output_row in assists:
        expected = reference.expert(block, expert, inputs[input_row].astype(np.float32))
        assert np.abs(outputs[output_row] - expected).max() < tolerance * expected.std()
    assert (outputs[unused_row] == 7).all()
