"""Ask the formats which other programs open some contents, and so choose the format that they get by default."""

from collections.abc import Callable, Iterable
from functools import cached_property

from quantplug import formats
from quantplug.errors import CheckpointError
from quantplug.formats.readers import ROTARY_FAULT, ROTARY_LAYERS, FileOutline, TransformersOutline, is_llama4
from quantplug.hf.configs import empty_models
from quantplug.hf.contents import Contents
from quantplug.hf.naming import Naming
from quantplug.module_names import EMBEDDING, EXPERT_MATRIX
from quantplug.weight import QuantWeight


def formats_to_try(contents: Contents, prefers: Callable[[type[formats.Format]], bool] = lambda _: True) -> list[str]:
    """Return the formats that may hold the contents, the best first.

    The best keep the static scales. The next best open in stock vLLM, and are among those that `prefers` accepts.
    """
    schemes = {each.scheme for layer in contents.layers for each in layer.outlines if isinstance(each, QuantWeight)}
    embeddings = [layer.outlines[0] for layer in contents.layers if EMBEDDING.search(layer.stored.name)]
    by_token = any(isinstance(each, QuantWeight) and each.row_group is None for each in embeddings)
    holding = formats.formats_holding(schemes, by_token)
    keeping_scales = [name for name in holding if contents.scales and formats.named(name).describes_static_scales]
    for_stock_vllm = [name for name in holding if prefers(formats.named(name)) and _suits_stock_vllm(contents, name)]
    return list(dict.fromkeys([*keeping_scales, *for_stock_vllm, formats.usual_format(schemes, by_token), holding[-1]]))


def _suits_stock_vllm(contents: Contents, format: str) -> bool:
    try:
        return Readers(contents, format).has_stock_vllm()
    except CheckpointError:  # The format cannot hold a layer, or not safely.
        return False


class Readers:
    """What stock vLLM, and transformers without quantplug, make of some contents in one format."""

    def __init__(self, contents: Contents, format: str) -> None:
        """Raise CheckpointError if the format cannot hold a layer."""
        self._contents = contents
        self._format = formats.named(format)
        source = contents.source_format if contents.is_converted else None
        self.file = FileOutline(
            contents.config.model_type if contents.config else "",
            contents.outlines(format),
            contents.dense_names(),
            is_tied=bool(contents.config and getattr(contents.config, "tie_word_embeddings", False)),
            has_quantized_drafter=not all(layer.module_name for layer in contents.layers),
            has_static_scales=bool(contents.scales),
            matched_activations=source.config.matched_activations if source else (),
        )

    def names(self) -> list[str]:
        """Return the words for each program that opens the file. Raise if stock vLLM would misread it."""
        return list(filter(None, ["stock vLLM" if self.has_stock_vllm() else None, self._transformers_reader]))

    def has_stock_vllm(self) -> bool:
        """Return whether stock vLLM opens the file. Raise if it would do so with wrong weights."""
        try:
            for name, weight in self.file.weights.items() if is_llama4(self.file.model_type) else ():
                if name.endswith(ROTARY_LAYERS) and self._format.stock_vllm_misorders(weight.scheme):
                    raise CheckpointError(f"{name}: {ROTARY_FAULT}")
            return self._format.opens_in_stock_vllm(self.file)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}; skip the layer, or choose a format other than {self._format.name}"
            ) from None

    def might_mislead_transformers(self) -> bool:
        """Return whether transformers might load the file with no error, and with wrong weights."""
        return not self._transformers_reader and self._format.might_mislead_transformers(self._in_transformers)

    def transformers_names(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Map transformers' name for each module to its stored name. It looks for its own names in a config."""
        names = {}
        for stored in stored_names if self._transformers_reader else ():
            for naming in () if EXPERT_MATRIX.fullmatch(stored) else self._namings:
                if naming.is_only_renamed(key := f"{stored}.weight"):
                    names[naming.parameter_name(key).removesuffix(".weight")] = stored
        return names

    @cached_property
    def _transformers_reader(self) -> str | None:
        return self._format.transformers_reader(self._in_transformers) if self._namings else None

    @cached_property
    def _namings(self) -> list[Naming]:
        """Return the names in each class that may open the file."""
        contents = self._contents
        return list(map(Naming, empty_models(contents.config, contents.model_class))) if contents.config else []

    @cached_property
    def _in_transformers(self) -> TransformersOutline:
        layers = [layer for layer in self._contents.layers if layer.module_name]
        experts = [layer for layer in layers if layer.stored.experts]
        first_keys = [f"{layer.stored.matrix_names[0]}.weight" for layer in experts]
        dense_keys = (key for each in self._contents.tensors for key in each.outlines)
        dense_experts = [key for key in dense_keys if EXPERT_MATRIX.fullmatch(key.removesuffix(".weight"))]
        return TransformersOutline(
            self.file,
            layer_schemes={layer.scheme for layer in layers if not layer.stored.experts},
            expert_schemes={getattr(each, "scheme", None) for layer in experts for each in layer.outlines},
            joins_experts=all(naming.has_place(key) for naming in self._namings for key in first_keys),
            joins_dense_experts=any(naming.has_place(key) for naming in self._namings for key in dense_experts),
        )
