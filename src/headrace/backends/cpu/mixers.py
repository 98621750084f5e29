"""Attention and delta-rule blocks, each with the memory that carries a sequence between steps."""

from dataclasses import dataclass

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.blocks import Attention, GatedDeltaNet, Mixer
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.footprint import page_bytes, state_bytes
from headrace.backends.cpu.memory import allocate
from headrace.backends.cpu.weights import load_norm, load_vector
from headrace.backends.placement import Capacity
from headrace.errors import ModelError


@dataclass(frozen=True)
class LoadedMixer:
    kernel: _kernels.Attention | _kernels.GatedDeltaNet
    memory: Bytes  # one row for each page or state slot


def load_mixer(block: Mixer, capacity: Capacity) -> LoadedMixer:
    try:
        if isinstance(block, Attention):
            return _load_attention(block, capacity)
        return _load_delta_rule(block, capacity.state_slots)
    except ValueError as error:
        raise ModelError(
            f"The CPU cannot run the layer of {block.output.name}: {error}; use another model"
        ) from error


def _load_attention(block: Attention, capacity: Capacity) -> LoadedMixer:
    size = page_bytes(block, capacity.kv_type)
    pages = allocate(capacity.pages * size)
    kernel = _kernels.Attention(
        heads=block.heads,
        kv_heads=block.kv_heads,
        head_dim=block.head_dim,
        score_scale=block.score_scale,
        frequencies=block.rotary.frequencies,
        interleaved=block.rotary.interleaved,
        query_norm=load_norm(block.query_norm) if block.query_norm else None,
        key_norm=load_norm(block.key_norm) if block.key_norm else None,
        gated=block.gated,
        eight_bit=capacity.kv_type == "q8",
        pages=pages,
        page_count=capacity.pages,
    )
    return LoadedMixer(kernel, pages.reshape(-1, size))


def _load_delta_rule(block: GatedDeltaNet, slots: int) -> LoadedMixer:
    states = allocate(slots * state_bytes(block))
    decay = load_vector(block.decay)
    kernel = _kernels.GatedDeltaNet(
        key_heads=block.key_heads,
        value_heads=block.value_heads,
        key_dim=block.key_dim,
        value_dim=block.value_dim,
        convolution=load_vector(block.convolution).reshape(-1, block.taps).T.ravel(),
        rates=-np.exp(decay) if block.decay_is_log else decay,
        time_bias=load_vector(block.time_bias),
        output_norm=load_norm(block.output_norm),
        tiled=block.tiled,
        states=states,
        slots=slots,
    )
    return LoadedMixer(kernel, states.reshape(-1, state_bytes(block)))
