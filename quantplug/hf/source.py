"""An opened checkpoint: the one place from which loading, quantizing and saving learn what it holds."""

import re
from functools import cached_property

from quantplug import formats
from quantplug.checkpoint.absent import with_absent_shard_hint
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import Checkpoint, fetch_model
from quantplug.checkpoint.stored_layer import StoredLayer, stored_layers
from quantplug.errors import with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.formats.experts import split_key
from quantplug.hf.configs import ModelConfigs, load_generation_config
from quantplug.hf.naming import Naming
from quantplug.hf.source_layers import LayerFinder, SourceLayer
from quantplug.hf.unneeded import is_computed
from quantplug.hf.validate import dense_keys, find_faults, raise_first_fault
from quantplug.module_names import CACHE_SCALES

_DRAFTER_CLASS = re.compile("eagle|speculator|draft", re.IGNORECASE)
_EAGLE3_NORMS = ("midlayer.hidden_norm.weight", "layers.0.hidden_norm.weight")


class Source(ModelConfigs):
    """A model's configs and tensors. The weights are fetched, and their headers read, when they are first needed."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.format = None if self.stored_config is None else formats.format_of(self.stored_config)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Return the tensors. Refuse quantized ones if the config says that the model is dense."""
        self.folder = fetch_model(self.pinned_files)
        checkpoint = Checkpoint.in_folder(self.folder)
        if self.format is None:
            with with_layer_name(str(self.files.name)):
                check_dense(checkpoint.dtypes)
        return checkpoint

    @cached_property
    def is_drafter(self) -> bool:
        """Return whether this is a drafter such as EAGLE, which runs only beside a target model, and only in vLLM."""
        import transformers

        unknown_classes = [name for name in self.architectures if not hasattr(transformers, name)]
        if "draft_vocab_size" in self.model_config or any(map(_DRAFTER_CLASS.search, unknown_classes)):
            return True
        # EAGLE's first release names its target's class. Its layer `fc` joins a token with the target's hidden state.
        is_named_as_target = self.has_class and any(name.endswith("ForCausalLM") for name in self.architectures)
        return is_named_as_target and not self.checkpoint.entries.keys().isdisjoint(("fc.weight", "model.fc.weight"))

    @property
    def speculation(self) -> dict[str, str] | None:
        """Return what vLLM's speculative config must say of this drafter, or None if it is no drafter."""
        if not self.is_drafter:
            return None
        keys = self.checkpoint.entries
        if any(key.endswith(_EAGLE3_NORMS) for key in keys):
            return {"method": "eagle3"}
        names = " ".join(self.architectures).lower()
        is_another_kind = _DRAFTER_CLASS.search(names) and "eagle" not in names  # vLLM tells those by their class.
        return {} if is_another_kind else {"method": "eagle"}

    @property
    def has_model(self) -> bool:
        """Return whether there is a transformers model to which the tensors belong."""
        return self.has_class and not self.is_drafter

    @cached_property
    def naming(self) -> Naming:
        """Return the translation between the checkpoint's names and the model's."""
        return Naming(self.empty_model)

    @cached_property
    def quantized(self) -> dict[str, StoredLayer]:
        """Return the model's layers that the checkpoint stores quantized, by the model's names."""
        return self.naming.locate_quantized(self.checkpoint, self.format) if self.format else {}

    @cached_property
    def layers(self) -> dict[str, SourceLayer]:
        """Return the model's layers that are quantized or could be, by the model's names."""
        return self._finder.model_layers(self.naming, self.quantized) if self.has_model else {}

    @cached_property
    def drafter_layers(self) -> dict[str, SourceLayer]:
        """Return the layers of a drafter, or of the model's multi-token prediction (MTP), by their stored names."""
        if self.is_drafter:
            return self._finder.projections()
        return self._finder.mtp_layers(self.naming, self.layers, self.left_out_keys) if self.has_model else {}

    @cached_property
    def other_layers(self) -> list[SourceLayer]:
        """Return the quantized layers that are neither the model's nor a drafter's, such as those of a tower."""
        taken = {key for layer in (*self.layers.values(), *self.drafter_layers.values()) for key in layer.keys}
        return [layer for layer in self._finder.quantized_layers() if taken.isdisjoint(layer.keys)]

    @cached_property
    def left_out_keys(self) -> list[str]:
        """Return the keys for which the model has no place: towers, MTP layers and the scales of a KV cache."""
        biases = {key for layer in self.quantized.values() for key in layer.bias_keys(self.checkpoint).values()}
        keys = dense_keys(self.checkpoint, self.format, self.quantized)
        return [key for key in keys if not (self.naming.has_place(key) or key in biases or is_computed(key))]

    @cached_property
    def scale_keys(self) -> list[str]:
        """Return the keys of the static scales for activations and for the KV cache."""
        unused = self.format.unused_names if self.format else ()
        keys = self.checkpoint.entries
        return [key for key in keys if key.endswith(CACHE_SCALES) or split_key(self.format, key)[1] in unused]

    def find_layer(self, name: str) -> SourceLayer | None:
        """Return a module's weight if it is stored, even if the module is of a class that cannot be quantized."""
        return self.layers.get(name) or self._finder.dense_layer(self.naming, name)

    def check(self) -> None:
        """Raise what `load_model` would raise, except for faults in the tensors' values.

        A drafter is not checked, and neither is a quantized model that has no class.
        """
        if self.is_drafter or (self.format is not None and not self.has_class):
            return
        empty_model = self.empty_model
        checkpoint = self.checkpoint
        load_generation_config(self.folder)
        layer_infos: dict[str, LayerInfo] = {}
        with with_absent_shard_hint(self.folder, checkpoint.entries):
            if self.format:
                for layer in stored_layers(checkpoint, self.format):
                    layer_infos |= layer.read_outlines(checkpoint, self.format)
            raise_first_fault(find_faults(empty_model, checkpoint, self.format, layer_infos))

    @cached_property
    def _finder(self) -> LayerFinder:
        return LayerFinder(self.checkpoint, self.format)
