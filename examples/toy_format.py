"""A whole format in one file, outside the package: signed 8-bit codes, with a scale for each group of columns.

python examples/toy_format.py quantize MODEL OUT --format toy
python examples/toy_format.py inspect OUT

After `import toy_format`, `quantplug.load_model(OUT)` and `vllm.LLM(OUT)` take the result too.
"""

import torch

import quantplug
from quantplug import CheckpointError, QuantWeight, Scheme, ZeroPoint
from quantplug.formats import CheckpointConfig, LayerSettings, StoredTensor, require

SIGN_BIT = 0x80  # flipping it turns two's complement into quantplug's unsigned codes


def toy_scheme(group_size):
    return Scheme(8, group_size, ZeroPoint.SYMMETRIC)


@quantplug.register_format
class ToyFormat(quantplug.Format):
    name = "toy"  # also the config's quant_method
    marker_name = "signed_codes"
    default_recipe = "int8-g32-sym"

    @classmethod
    def from_config(cls, config):
        if (group_size := config.whole("group_size")) is None or group_size < 1:
            raise config.invalid("group_size", group_size, "positive")
        settings = LayerSettings(toy_scheme(group_size))
        return cls(CheckpointConfig(cls.name, cls.name, settings, skipped=config.names("dense") or ()))

    @classmethod
    def describe(cls, weights, dense):
        return {"quant_method": cls.name, "group_size": next(iter(weights.values())).scheme.group_size, "dense": dense}

    def stored_tensors(self):
        return StoredTensor("signed_codes", torch.int8, output_axis=0), StoredTensor("steps", torch.float16, 0)

    def decode(self, tensors, module=None):
        codes, steps = require(tensors, "signed_codes", [torch.int8]), require(tensors, "steps", [torch.float16])
        scheme, (rows, columns) = self.config.default.scheme, codes.shape
        if steps.shape != (rows, scheme.group_count(columns)):
            raise CheckpointError(f"'steps' is {list(steps.shape)}, which contradicts {scheme}")
        return QuantWeight(scheme, columns, codes.view(torch.uint8) ^ SIGN_BIT, steps)

    def encode(self, weight):
        is_plain = weight.row_group is None and weight.column_group is None and weight.scales.dtype == torch.float16
        if weight.scheme != self.config.default.scheme or not is_plain:
            raise CheckpointError(f"this toy file holds plain {self.config.default.scheme} only, not {weight}")
        return {"signed_codes": (weight.codes ^ SIGN_BIT).view(torch.int8), "steps": weight.scales.contiguous()}


if __name__ == "__main__":
    from quantplug.cli import main

    main()
