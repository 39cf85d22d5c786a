"""Which of our files transformers opens by itself, and which it would misread.

It only warns of weights that it cannot place, and leaves the model's own random. tests/hf/test_other_readers.py holds
it to these rules.
"""

from collections.abc import Iterable
from functools import cached_property

from quantplug.hf.configs import empty_models
from quantplug.hf.contents import Contents, PlannedLayer
from quantplug.hf.experts import is_llama4
from quantplug.hf.naming import Naming
from quantplug.module_names import EMBEDDING, EXPERT_MATRIX
from quantplug.scheme import MXFP4, Code, Scheme
from quantplug.weight import QuantWeight

# These formats' configs name modules, and transformers takes the names for those of its own class.
_NAMING_MODULES = ("compressed-tensors", "bitsandbytes", "fbgemm_fp8")
# These classes read a layer's `weight` as they are built, which a packed layer lacks. dev/readers.py found them.
_NEEDING_WEIGHTS = ("falcon", "gpt_bigcode", "mamba2", "modernbert-decoder")


class TransformersReader:
    """What `from_pretrained`, without quantplug, makes of some contents in one format."""

    def __init__(self, contents: Contents, format: str) -> None:
        self._contents = contents
        self._format = format
        layers = [layer for layer in contents.layers if layer.module_name]
        self._experts = [layer for layer in layers if layer.stored.experts]
        self._others = [layer for layer in layers if not layer.stored.experts]
        self._has_embedding = any(EMBEDDING.search(layer.stored.name) for layer in self._others)

    @cached_property
    def promise(self) -> str | None:
        """Return the words that say how transformers opens the file, or None if it does not."""
        if not self._namings:
            return None
        if self._format == "compressed-tensors":
            return self._promise_for_compressed_tensors()
        if self._has_embedding:
            return None
        if self._format == "mxfp4":
            return "transformers"
        if self._format == "fbgemm_fp8" and all(map(self._is_llama4s, self._experts)):
            return "transformers with FBGEMM"
        promises = {"bitsandbytes": "transformers with bitsandbytes", "bitnet": "transformers"}
        return None if self._experts else promises.get(self._format)

    @property
    def might_misread(self) -> bool:
        """Return whether transformers might load the file with no error, and with wrong weights."""
        if self.promise:
            return False
        if self._format == "hqq":  # It loads no HQQ layer.
            return True
        if self._format in ("gptq", "bitblas"):  # It hands them to GPTQModel.
            return not self._joins_experts
        if self._format == "quantplug":  # Any weight that it can place has the wrong shape.
            return not (self._others or self._joins_experts)
        return bool(self._experts) or (self._format == "fbgemm_fp8" and self._has_embedding)

    def other_names(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Map each name that a config must have too, since transformers gives it to a module, to the stored name."""
        if self._format not in _NAMING_MODULES or not self.promise:
            return {}
        names = {}
        for stored in stored_names:
            for naming in () if EXPERT_MATRIX.fullmatch(stored) else self._namings:
                if naming.is_only_renamed(key := f"{stored}.weight"):
                    names[naming.parameter_name(key).removesuffix(".weight")] = stored
        return names

    @cached_property
    def _namings(self) -> list[Naming]:
        """Return the names in each class that may open the file."""
        contents = self._contents
        return list(map(Naming, empty_models(contents.config, contents.model_class))) if contents.config else []

    @cached_property
    def _joins_experts(self) -> bool:
        """Return whether transformers knows how to join the quantized experts, which have a module each."""
        keys = [f"{layer.stored.matrix_names[0]}.weight" for layer in self._experts]
        return all(naming.has_place(key) for naming in self._namings for key in keys)

    def _is_llama4s(self, layer: PlannedLayer) -> bool:
        return is_llama4(self._namings[0].module(layer.module_name))

    def _promise_for_compressed_tensors(self) -> str | None:
        weights = [each for layer in (*self._others, *self._experts) for each in layer.outlines]
        if not all(isinstance(each, QuantWeight) and _has_plain_groups(each) for each in weights):
            return None
        if self._contents.scales or not self._decodes_experts():
            return None
        schemes = {layer.scheme for layer in self._others}
        # Only unpacking reads zero-points and embeddings, and gives FP4 in the model's dtype.
        is_simple = all(each.symmetric and each.code is not Code.E2M1 for each in schemes)
        if is_simple and not self._has_embedding and self._contents.model_type not in _NEEDING_WEIGHTS:
            return "transformers with compressed-tensors"
        # Unpacking takes all layers to be alike.
        is_uniform = len(schemes | {layer.scheme for layer in self._experts}) == 1
        return "transformers with CompressedTensorsConfig(dequantize=True)" if is_uniform else None

    def _decodes_experts(self) -> bool:
        """Return whether the experts come out right. Those that it joins, it takes to be quantized, and all alike."""
        dense_keys = [key for each in self._contents.tensors for key in each.outlines]
        dense_keys = [key for key in dense_keys if EXPERT_MATRIX.fullmatch(key.removesuffix(".weight"))]
        if any(naming.has_place(key) for naming in self._namings for key in dense_keys):
            return False
        schemes = {layer.scheme for layer in self._experts}
        return self._joins_experts and len(schemes) <= 1 and all(map(_needs_only_scales, schemes))


def _has_plain_groups(weight: QuantWeight) -> bool:
    """Return whether a weight has no act-order, and no short last group unless it has blocks."""
    scheme = weight.scheme
    is_whole = scheme.block_rows > 1 or weight.in_features % (scheme.group_size or 1) == 0
    return is_whole and weight.column_group is None


def _needs_only_scales(scheme: Scheme) -> bool:
    """Return whether a scheme has no zero-points and no global scale, both of which transformers drops in experts."""
    return scheme.symmetric and (scheme.code is not Code.E2M1 or scheme.group_size == MXFP4.group_size)
