"""Every name of another library that `hf` and `tools` rely on although it is private or undocumented."""

import inspect
import pkgutil

import pytest
import torch
import transformers
from packaging.version import Version

from tests.support import tiny_llama, tiny_moe

# Each entry maps a name to the file that needs it.
IMPORTABLE = {
    "torch._dynamo:OptimizedModule": "hf/modules.py",
    "torch._dynamo.exc:TorchDynamoException": "tools/decoding.py",
    "torch.cuda.memory:_dump_snapshot": "tools/generate.py",
    "torch.cuda.memory:_record_memory_history": "tools/generate.py",
    "torch.nn:Module._load_from_state_dict": "hf/experts.py",
    "torch.nn:Module._save_to_state_dict": "hf/encoding.py",
    "torch.utils._python_dispatch:is_traceable_wrapper_subclass": "tools/generate.py",
    "transformers.conversion_mapping:get_model_conversion_mapping": "hf/naming.py",
    "transformers.core_model_loading:WeightConverter.add_tensor": "hf/naming.py",
    "transformers.core_model_loading:WeightConverter.convert": "hf/naming.py",
    "transformers.core_model_loading:dot_natural_key": "hf/naming.py",
    "transformers.core_model_loading:rename_source_key": "hf/naming.py",
    "transformers.core_model_loading:revert_weight_conversion": "hf/spelling.py",
    "transformers.dynamic_module_utils:custom_object_save": "hf/save.py",
    "transformers.dynamic_module_utils:get_class_from_dynamic_module": "hf/configs.py",
    "transformers.integrations.moe:_default_apply_gate": "hf/experts.py",
    "transformers.modeling_utils:remove_tied_weights_from_state_dict": "hf/encoding.py",
    "transformers.models.falcon.modeling_falcon:FalconLinear": "hf/modules.py",
    "transformers.models.gpt_oss.modeling_gpt_oss:GptOssExperts": "hf/experts.py",
    "transformers.models.llama4.modeling_llama4:Llama4TextExperts": "hf/experts.py",
    "transformers.quantizers.auto:AUTO_QUANTIZATION_CONFIG_MAPPING": "hf/quantizer.py",
    "transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING": "hf/quantizer.py",
    "transformers.quantizers.base:HfQuantizer._process_model_after_weight_loading": "hf/quantizer.py",
    "transformers.quantizers.base:HfQuantizer._process_model_before_weight_loading": "hf/quantizer.py",
    "transformers.quantizers.base:HfQuantizer.get_state_dict_and_metadata": "hf/quantizer.py",
}


def experts():
    return tiny_moe().model.layers[0].mlp.experts


def compiled():
    return torch.compile(torch.nn.Identity(), backend="eager")


def dispatched():
    hooks = pytest.importorskip("accelerate.hooks")
    return hooks.add_hook_to_module(torch.nn.Identity(), hooks.ModelHook())


def adapted():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(tiny_llama(), config).get_base_model()


def lora_layer():
    return adapted().model.layers[0].self_attn.q_proj


def saved_head():
    return adapted().lm_head


# Each entry is a function that makes an object, an attribute of that object, and the file that needs it.
ATTRIBUTES = [
    (compiled, "_orig_mod", "hf/modules.py"),
    (dispatched, "_hf_hook", "hf/quantizer.py"),
    (experts, "_apply_gate", "hf/experts.py"),
    (experts, "act_fn", "hf/experts.py"),
    (experts, "has_gate", "hf/experts.py"),
    (experts, "has_post_expert_norm", "hf/experts.py"),
    (experts, "is_concatenated", "hf/experts.py"),
    (experts, "is_transposed", "hf/experts.py"),
    (lora_layer, "base_layer", "hf/modules.py"),
    (lora_layer, "lora_A", "hf/experts.py"),
    (saved_head, "original_module", "hf/modules.py"),
    (tiny_llama, "_buffers", "hf/calibration/blocks.py"),
    (tiny_llama, "_from_config", "hf/configs.py"),
    (tiny_llama, "_hf_peft_config_loaded", "hf/quantizer.py"),
    (tiny_llama, "_keys_to_ignore_on_load_missing", "hf/naming.py"),
    (tiny_llama, "_keys_to_ignore_on_load_unexpected", "hf/placeholders.py"),
    (tiny_llama, "_keys_to_ignore_on_save", "hf/encoding.py"),
    (tiny_llama, "_parameters", "hf/calibration/blocks.py"),
    (tiny_llama, "_supports_default_dynamic_cache", "tools/decoding.py"),
    (tiny_llama, "_tied_weights_keys", "hf/ties.py"),
    (tiny_llama, "all_tied_weights_keys", "hf/ties.py"),
]


@pytest.mark.parametrize("name", IMPORTABLE)
def test_name_can_be_imported(name):
    assert pkgutil.resolve_name(name) is not None, f"{IMPORTABLE[name]} needs it"


@pytest.mark.parametrize(("make", "attribute", "file"), ATTRIBUTES)
def test_attribute_exists(make, attribute, file):
    if attribute == "has_post_expert_norm" and Version(transformers.__version__) < Version("5.25"):
        pytest.skip("early releases have no experts with such a norm")
    assert hasattr(make(), attribute), f"{file} needs it"


def test_hub_kernels_mark_the_classes_that_they_replace():
    """`hf/quantizer.py` looks for the mark. Only the `kernels` package sets it on models, so this reads the source."""
    assert ".kernel_layer_name = " in inspect.getsource(pkgutil.resolve_name("transformers.integrations.hub_kernels"))
