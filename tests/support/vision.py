"""A small Qwen with a vision tower, in both containers, and what transformers makes of it."""

import io
from functools import cached_property
from unittest.mock import patch

import gguf
import numpy as np
import PIL.Image

from headrace.engine.requests import Request
from headrace.vision.decoding import ImageDecoder
from headrace.vision.images import PlacedImage
from support import tiny_vocabulary
from support.engines import ask
from support.tiny_models import TinyModel, random_tokens
from support.tiny_safetensors import encoded_entries, write_folder

START, PAD, END = tiny_vocabulary.IMAGE_TOKENS
PATCH, WIDTH, MOST_TOKENS = 4, 32, 24
VISION = {
    "depth": 2, "hidden_size": WIDTH, "intermediate_size": 40, "num_heads": 2,
    "patch_size": PATCH, "num_position_embeddings": 25, "out_hidden_size": 128,
}  # fmt: skip


def picture(height=32, width=48, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def prompt_with(*pictures):
    tokens, placed = random_tokens(5), []
    for each in pictures:
        image = ImageDecoder(2 * PATCH, MOST_TOKENS).read(saved(each))
        placed.append(PlacedImage(len(tokens) + 1, image))
        tokens += [START, *[PAD] * image.tokens, END, *random_tokens(7, len(tokens))]
    return tokens, placed


def reply_to(engine, *pictures, **options):
    tokens, images = prompt_with(*pictures)
    return ask(engine, Request(tokens, max_tokens=4, keep_logits=True, images=images, **options))


def tower_weights():
    shapes = {"patch_embed.proj": (WIDTH, 3, 2, PATCH, PATCH), "merger.norm": (WIDTH,)}
    shapes |= {"merger.linear_fc1": (4 * WIDTH, 4 * WIDTH), "merger.linear_fc2": (128, 4 * WIDTH)}
    block = {
        "norm1": (WIDTH,), "norm2": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH),
        "attn.proj": (WIDTH, WIDTH), "mlp.linear_fc1": (40, WIDTH), "mlp.linear_fc2": (WIDTH, 40),
    }  # fmt: skip
    shapes |= {f"blocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    normal = np.random.default_rng(1).normal
    weights = {"pos_embed.weight": normal(size=(25, WIDTH))}
    for name, shape in shapes.items():
        spread = 1.3 / np.sqrt(np.prod(shape[1:])) if shape[1:] else 0.2
        weights[f"{name}.weight"] = normal(len(shape) == 1, spread, shape)
        weights[f"{name}.bias"] = normal(0, 0.2, shape[0])
    return {f"visual.{name}": values.astype(np.float32) for name, values in weights.items()}


def write_projector(path, kind="qwen3vl_merger", name="tiny"):
    """As llama.cpp's converter does."""
    writer, names = gguf.GGUFWriter(path, "clip"), gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, 2)
    writer.add_name(name)
    writer.add_clip_projector_type(kind)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_block_count(2)
    writer.add_vision_head_count(2)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for source, values in tower_weights().items():
        match source.split("."):
            case [_, "patch_embed", _, "weight"]:
                writer.add_tensor("v.patch_embd.weight", values[:, :, 0].copy())
                writer.add_tensor("v.patch_embd.weight.1", values[:, :, 1].copy())
            case [_, "merger", part, end]:
                writer.add_tensor(f"{merger[part]}.{end}", values)
            case _:
                writer.add_tensor(names.get_name(source, (".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class SeeingModel:
    def __init__(self, directory, architecture="qwen35moe", **overrides):
        settings = {"rope_theta": 30.0, "rope_parameters": {"mrope_section": [4, 2, 2]}}
        settings |= {"num_hidden_layers": 2, "mtp_num_hidden_layers": 1}
        tiny = TinyModel(directory, architecture, **settings | overrides)
        config = {
            "model_type": tiny.config["model_type"].removesuffix("_text"),
            "architectures": [
                tiny.config["architectures"][0].replace("CausalLM", "ConditionalGeneration")
            ],
            "text_config": tiny.config,
            "vision_config": VISION,
            "image_token_id": PAD,
        }
        weights = {k.replace("model.", "model.language_model."): v for k, v in tiny.weights.items()}
        weights |= {f"model.{name}": values for name, values in tower_weights().items()}
        with patch.dict(tiny_vocabulary.SPECIAL, tiny_vocabulary.IMAGE_TOKENS):
            self.safetensors = write_folder(directory / "seeing", config, encoded_entries(weights))
            self.gguf = tiny.gguf
        write_projector(directory / "mmproj-F32.gguf")

    @cached_property
    def transformers(self):
        from transformers import AutoModelForImageTextToText as Model

        options = {"attn_implementation": "eager", "use_kernels": False}
        model, report = Model.from_pretrained(self.safetensors, output_loading_info=True, **options)
        assert not report["missing_keys"], report
        return model.eval()

    def expected(self, reply, *pictures):
        """The logits before each of the reply's tokens, by transformers' own preprocessor."""
        import torch
        from transformers import Qwen2VLImageProcessorPil

        size = dict.fromkeys(("shortest_edge", "longest_edge"), MOST_TOKENS * (2 * PATCH) ** 2)
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        processor = Qwen2VLImageProcessorPil(patch_size=PATCH, size=size, **colours)
        ids = torch.tensor([prompt_with(*pictures)[0] + reply.ids[:-1]])
        inputs = processor(images=list(pictures), return_tensors="pt")
        with torch.no_grad():
            output = self.transformers(ids, mm_token_type_ids=(ids == PAD).int(), **inputs)
        return output.logits[0, -len(reply.ids) :].numpy()

    def error(self, reply, *pictures):
        expected = self.expected(reply, *pictures)
        logits = np.stack([token.logits for token in reply.tokens])
        return np.linalg.norm(logits - expected) / np.linalg.norm(expected)
