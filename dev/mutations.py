"""Random damage to configs and safetensors files, for the fuzzer."""

import copy
import json
import math

NUMBERS = (
    0,
    1,
    -1,
    -2,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    16,
    31,
    32,
    64,
    128,
    100_000,
    2**31,
    2**63,
    10**30,
    0.5,
    4.0,
    1e308,
    1e-60,
)
WORDS = ("", " ", "4", "true", "gptq", "gptq_v2", "gptq_p", "bitblas", "hqq", "fbgemm_fp8", "awq", "int8", "int16")
WORDS += ("original", "rescale", "quantized", "float16", "lm_head", "(", "(a*)*b", ".*", "\0", "²", "9" * 5000)
VALUES = (*NUMBERS, *WORDS, None, True, False, math.nan, math.inf, [], {}, [None], [[1]], ["mlp"], {"bits": 2})
KEYS = ("bits", "group_size", "sym", "desc_act", "quant_method", "checkpoint_format", "pack_dtype", "lm_head", "meta")
KEYS += ("dynamic", "zeros_mode", "interleaved", "nbits", "axis", "quant_config", "skip_modules", "activation_scale_ub")
KEYS += ("modules_to_not_convert", "weight_quant_params", "quantization_config", "+:.*", "-:.*mlp", "+:[", "")
LEAVES = ("qweight", "qzeros", "zeros", "scales", "g_idx", "weight", "weight_scale", "W_q", "scale", "zero", "bias")
BYTES_OF = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "I16": 2, "U16": 2, "F16": 2, "BF16": 2}
BYTES_OF |= {"I32": 4, "U32": 4, "F32": 4, "I64": 8, "U64": 8, "F64": 8}


def mutate_json(rng, content):
    """Replaces, removes, adds or wraps one value, at any depth."""
    root = [copy.deepcopy(content)]
    parent, key = rng.choice(list(_places(root)))
    value, other, kind = parent[key], copy.deepcopy(rng.choice(VALUES)), rng.random()
    if kind < 0.15 and parent is not root:
        del parent[key]
    elif kind < 0.35 and isinstance(parent, dict):
        parent[rng.choice(KEYS)] = other
    elif kind < 0.4:
        parent[key] = rng.choice(([value], {"value": value}, str(value)))
    elif kind < 0.6 and type(value) is int:
        parent[key] = rng.choice((value + 1, value - 1, value * 2, value // 2, -value))
    else:
        parent[key] = other
    return root[0]


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])


def mutate_shard(rng, content):
    """Mostly leaves a well-formed file with one odd tensor, since a broken file never reaches the formats."""
    length = int.from_bytes(content[:8], "little")
    try:
        header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
        tensors = {
            name: (entry["dtype"], list(entry["shape"]), data[slice(*entry["data_offsets"])])
            for name, entry in header.items()
            if name != "__metadata__"
        }
        kind = rng.random()
        if kind < 0.85:
            _mutate_tensor(rng, tensors)
            return _written(tensors)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):  # it was broken already
        return content
    if kind < 0.95:
        return _joined(mutate_json(rng, header), data)
    at = rng.randrange(8 + length)
    return rng.choice((content[: rng.randrange(len(content))], content[:at] + rng.randbytes(1) + content[at + 1 :]))


def _mutate_tensor(rng, tensors):
    name = rng.choice(sorted(name for name in tensors if not name.startswith("expected")))
    (dtype, shape, data), kind = tensors[name], rng.randrange(8)
    if kind == 0:
        del tensors[name]
        return
    if kind == 1:
        name = "".join(name.rpartition(".")[:2]) + rng.choice(LEAVES)
    elif kind == 2:
        dtype = rng.choice(sorted(BYTES_OF))
    elif kind == 3:
        shape = rng.choice((shape[::-1], [math.prod(shape)], [1, *shape], [*shape, 1], shape[1:], []))
    elif kind in (4, 5) and shape:
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice((0, 1, abs(shape[axis] - 1), shape[axis] + 1, shape[axis] // 2, shape[axis] * 2))
    else:  # HQQ keeps its settings in the values of small tensors
        data = rng.choice((rng.randbytes(len(data)), b"\xff", b"\0", b"\x7f", rng.randbytes(1) + data[1:]))
    size = math.prod(shape) * BYTES_OF[dtype]
    if size < 1 << 24:
        tensors[name] = dtype, shape, ((data or b"\1") * (size // max(len(data), 1) + 1))[:size]


def _written(tensors):
    header, start = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + len(data)]}
        start += len(data)
    return _joined(header, b"".join(data for _, _, data in tensors.values()))


def _joined(header, data):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data
