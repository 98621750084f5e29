"""Quantising and dequantising with compressed-tensors, auto-round and nvidia-modelopt."""


def compress(weights, preset, selected):
    """Return the tensors to save, and the package's own dequantisation of each selected matrix.

    `preset` is one of the package's scheme names, such as NVFP4A16 or FP8_BLOCK.
    """
    import torch
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import (
        initialize_module_for_quantization,
        preset_name_to_scheme,
    )

    stored, dequantised = {}, {}
    for name, values in weights.items():
        values = torch.as_tensor(values)
        if not selected(name):
            stored[name] = dequantised[name] = values.clone()
            continue
        linear = torch.nn.Linear(
            *values.shape[::-1], bias=False, dtype=torch.float32, device="meta"
        )
        linear.weight = torch.nn.Parameter(values.float(), requires_grad=False)
        initialize_module_for_quantization(linear, preset_name_to_scheme(preset, ["Linear"]))
        _set_scales(linear)
        compress_module(linear)
        module = name.removesuffix("weight")
        stored |= {module + key: tensor.clone() for key, tensor in linear.state_dict().items()}
        decompress_module(linear)
        dequantised[name] = linear.weight.data
    return stored, dequantised


def _set_scales(linear):
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = linear.weight.data, linear.quantization_scheme.weights
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        linear.weight_global_scale.data.copy_(global_scale)
    tile = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, arguments.group_size),
        "tensor_group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    low, high = (
        torch.nn.functional.max_pool2d(signed[None], tuple(tile), ceil_mode=True)[0]
        for signed in (-weight, weight)
    )
    scales, zeros = calculate_qparams(-low, high, arguments, global_scale)
    if not arguments.symmetric:
        linear.weight_zero_point.data.copy_(zeros)
    linear.weight_scale.data.copy_(scales.reshape(linear.weight_scale.shape))
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.fill_(1)


def auto_round_pack(weights, layout, bits, selected, group_size=64):
    """As `compress`, for one of AutoRound's layouts. The weights are rounded here."""
    import torch
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    stored, dequantised, top = {}, {}, 2**bits - 1
    for name, values in weights.items():
        values = torch.as_tensor(values)
        if not selected(name):
            stored[name] = dequantised[name] = values.clone()
            continue
        groups = values.unflatten(1, (-1, group_size))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low) / top).half().float()
        zeros = (-low / scales).round().clamp(1, top)
        codes = (groups / scales + zeros).round().clamp(0, top)
        dequantised[name] = ((codes - zeros) * scales).flatten(1)
        linear = torch.nn.Linear(*values.shape[::-1], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(dequantised[name], requires_grad=False)
        scales, zeros = scales[..., 0], zeros[..., 0]
        if layout == "auto_round:auto_awq":
            grids = {"scales": scales.T.contiguous(), "zeros": zeros.T.contiguous()}
            packed = WQLinear_GEMM.from_linear(linear, bits, group_size, **grids, device="cpu")
        else:
            kind = qlinear_torch if layout == "auto_round" else qlinear_torch_zp
            packed = kind.QuantLinear(bits, group_size, *values.shape[::-1], bias=False)
            packed.device = "cpu"
            packed.pack(linear, scales, zeros, device="cpu")
        module = name.removesuffix("weight")
        stored |= {module + key: tensor.contiguous() for key, tensor in packed.state_dict().items()}
    return stored, dequantised


def modelopt_dequantised(stored):
    import torch
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weights = {}
    for name, codes in stored.items():
        scale = stored.get(f"{name}_scale")
        if scale is not None and codes.dtype == torch.uint8:
            packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            factor = stored[f"{name}_scale_2"]
            weights[name] = packed.dequantize(
                scale=scale, double_scale=factor, block_sizes={-1: 16}
            )
        elif scale is not None:
            blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
            scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
            packed = FP8QTensor(codes.shape, torch.float32, codes)
            weights[name] = packed.dequantize(scale=scale, block_sizes=blocks)
        elif "_scale" not in name:
            weights[name] = codes
    return {name: values.float().numpy() for name, values in weights.items()}
