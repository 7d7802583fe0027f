"""The private names of other libraries that the package relies on, and where each must still be found."""

import ast
import importlib.util
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import transformers

import dynquant_hf

#: Many of these are set on instances or passed as keywords, so they are looked for in the library's source file.
IN_SOURCE = {
    "transformers/modeling_utils.py": """_auto_class _can_compile_fullgraph _from_config
        _get_dtype_plan _get_resolved_checkpoint_files
        _hf_peft_config_loaded _is_hf_initialized _is_on_hf_mount _is_quantized _keys_to_ignore_on_load_missing
        _keys_to_ignore_on_load_unexpected _keys_to_ignore_on_save _load_pretrained_model _tied_weights_keys
        _gradient_checkpointing_func _loss_function""",
    "transformers/core_model_loading.py": "_materialize_copy _weight_conversions",
    "transformers/configuration_utils.py": "_attn_implementation _experts_implementation_internal _name_or_path",
    "transformers/utils/hub.py": """_raise_exceptions_for_connection_errors _raise_exceptions_for_missing_entries
        _upload_modified_files""",
    "transformers/quantizers/base.py": "_process_model_after_weight_loading _process_model_before_weight_loading",
    "transformers/integrations/moe.py": "_apply_gate _default_apply_gate _apply_post_expert_norm",
    "transformers/models/rwkv/modeling_rwkv.py": "_rescale_layers",
    "transformers/trainer.py": "_n_gpu _push_from_checkpoint _train_batch_size",
    "transformers/models/auto/auto_factory.py": "_adapter_model_path _BaseAutoModelClass",
    "peft/auto.py": "_BaseAutoPeftModel",
    "transformers/distributed/tensor_parallel.py": "_hf_quantized_needs_local_tp",
    "peft/tuners/tuners_utils.py": "_all_available_adapter_names _cast_input_dtype _unload_and_optionally_merge",
    "transformers/integrations/deepspeed.py": "_hf_deepspeed_config_weak_ref",
    "trl/trainer/async_grpo_trainer.py": "_init_lora_sync",
    "accelerate/accelerator.py": "_prepare_deepspeed",
    "accelerate/hooks.py": "_hf_hook _old_forward",
    "torch/nn/modules/module.py": """_apply _load_from_state_dict _forward_hooks _forward_pre_hooks
        _global_forward_hooks _global_forward_pre_hooks _non_persistent_buffers_set
        _backward_hooks _backward_pre_hooks _global_backward_hooks _global_backward_pre_hooks _compiled_call_impl""",
    "torch/_dynamo/eval_frame.py": "_orig_mod",
    "transformers/generation/utils.py": """_sample _beam_search _assisted_decoding _valid_auto_compile_criteria
        _is_user_defined""",
    "torch/distributed/fsdp/_fully_shard/_fsdp_param.py": "_init_sharded_param _module_info",
    "torch/distributed/fsdp/_common_utils.py": "_fsdp_wrapped_module",
}
#: These are looked up from `torch`.
IN_TORCH = """_C._are_functorch_transforms_active _C._construct_storage_from_data_pointer
    _C._disabled_torch_function_impl _C._get_tracing_state _C._has_storage _C._is_any_autocast_enabled
    _C._len_torch_dispatch_stack Tensor._make_wrapper_subclass cpu._is_avx512_bf16_supported
    ops.aten._unsafe_view.default._schema utils._pytree.tree_map_only _lazy_clone
    autograd.forward_ad._current_level _C._autograd._get_current_graph_task_keep_graph Tensor._version"""
IN_TORCH_WITH_CUDA = "_C._cuda_getCurrentRawStream"
#: transformers 5.17 needs the first and 5.27 ignores it. Version 4 saved the second with quantized models.
IN_OLD_VERSIONS = "_commit_hash _pre_quantization_dtype"
#: transformers 5.17 lacks this, and has no model that needs it.
IN_NEW_VERSIONS = {"_apply_post_expert_norm"}
#: nn.Module's own tables; a named tuple's method; our compiled modules and their sources; and ends of names.
EXEMPT = """_parameters _buffers _modules _replace _cpu _cuda _source _bias _token_id _trainer _wrapped_module
    _blocks _packed _scale _scale_inv _scales _shape _zero_point"""


def outside_names():
    """Each private name that the package mentions but does not define, with a file that mentions it."""
    used, defined = {}, set()
    for path in Path(dynquant_hf.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
                    used[name] = path.name
                case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                    used |= dict.fromkeys(name.split("."), path.name)
    return {name: file for name, file in used.items() if re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in defined}


@pytest.mark.parametrize("file", IN_SOURCE)
def test_the_library_still_has_the_names(file):
    package, _, inside = file.partition("/")
    source = Path(importlib.util.find_spec(package).origin).parent.joinpath(inside).read_text(encoding="utf-8")
    missing = set(IN_SOURCE[file].split()) - set(re.findall(r"\w+", source))
    assert missing <= (IN_NEW_VERSIONS if transformers.__version__.startswith("5.17.") else set())


@pytest.mark.parametrize("path", [*IN_TORCH.split(), *[IN_TORCH_WITH_CUDA] * bool(torch.version.cuda)])
def test_torch_still_has_the_name(path):
    assert attrgetter(path)(torch) is not None


def test_every_outside_private_name_is_listed():
    tables = (*IN_SOURCE, *IN_SOURCE.values(), IN_TORCH, IN_TORCH_WITH_CUDA, IN_OLD_VERSIONS, EXEMPT)
    listed = re.findall(r"\w+", " ".join(tables))
    found = outside_names()
    assert "_hf_hook" in found
    assert not {name: file for name, file in found.items() if name not in listed}
