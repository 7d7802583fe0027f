"""What the errors about another tool's checkpoint advise can be done."""

import json
import re
import shutil

import pytest
import torch

from tests.interop.test_loading import FORMATS, assert_matches
from tests.interop.writers import edit_config, write_model
from tests.models import load, logits, reload


def test_a_plain_load_is_advised_only_where_transformers_knows_the_method(checkpoint, tmp_path, no_other_library):
    foreign, _ = write_model(checkpoint(), tmp_path, {"quant_method": "exl2"}, FORMATS["gptq"][1])
    with pytest.raises(ValueError, match=r"'exl2'.* Quantize the float model instead\.$"):
        load(foreign)
    edit_config(foreign, quantization_config={"quant_method": "eetq"})
    with pytest.raises(ValueError, match="or load this one without DynQuantConfig"):
        load(foreign)
    with pytest.raises(ImportError, match="Install the quantizer's library"):
        reload(foreign)


def test_one_of_two_weight_files_is_named_in_autoawqs_own_settings(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, None, FORMATS["awq"][1])
    (foreign / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}))
    shutil.copy((foreign / "model.safetensors").rename(foreign / "a.safetensors"), foreign / "b.safetensors")
    with pytest.raises(ValueError, match="Name one in") as error:
        load(foreign)
    file, choice = re.search(r"Name one in (\S+), as in (.*)\.", str(error.value)).groups()
    (foreign / file).write_text(json.dumps(json.loads((foreign / file).read_text()) | json.loads(choice)))
    assert_matches(load(foreign), twin, 14)


def test_an_option_that_cannot_apply_is_left_out_or_given_to_the_float_model(checkpoint, tmp_path):
    foreign, twin = write_model(checkpoint(), tmp_path, *FORMATS["gptq"])
    options = {"calibration": None, "bits": 8, "modules_to_not_convert": ["q_proj"]}
    left = dict(options)
    for name in ("bits", "modules_to_not_convert"):
        with pytest.raises(ValueError, match=f"Leave {name} out, or pass it with the float model"):
            load(foreign, options=left)
        del left[name]
    assert torch.equal(logits(load(foreign, options=left)), logits(load(foreign)))
    attention = load(twin, options=options).model.layers[0].self_attn
    assert attention.k_proj.bits == 8 and type(attention.q_proj) is torch.nn.Linear
