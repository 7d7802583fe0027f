"""Each kind of load, and what follows it, with the model on a GPU. Other files test the same things on the CPU."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from dynquant_hf import export, report
from tests.calibrate.test_parts import saved
from tests.checkpoint.rounding import BNB, four_bit, fp8_config, scaled, write_rounded
from tests.lora.adapters import adapt
from tests.models import load, logits, reload
from tests.plan.test_recipe import count_work, packed_bytes
from tests.weights import relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = {"device_map": "cuda"}


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "bert", "t5", "vit", "whisper", "llava"])
def test_a_second_load_gives_the_same_bytes_with_no_probe(checkpoint, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DYNQUANT_CACHE")
    is_decoder, work = kind in ("llama", "mixtral", "gpt2"), count_work(monkeypatch)
    where = (checkpoint(kind),) if is_decoder else (tmp_path / "float", saved(kind, tmp_path / "float")[0])
    first = load(*where, options={"target_bits": 5}, dtype=torch.bfloat16, **GPU)
    assert work.pop("measure") and {layer.backend for layer in report(first).layers} == {"cuda"}
    assert packed_bytes(load(*where, options={"target_bits": 5}, dtype=torch.bfloat16, **GPU)) == packed_bytes(first)
    assert not work["measure"]


@pytest.mark.parametrize(("config", "write"), [(fp8_config(), scaled()), (BNB, four_bit(nested=True))])
def test_a_rounded_source_loads_like_its_float_twin(checkpoint, tmp_path, config, write):
    rounded, twin = write_rounded(checkpoint(), tmp_path, config, write)
    assert packed_bytes(load(rounded, **GPU)) == packed_bytes(load(twin, **GPU))


def test_an_adapter_reopens_on_its_base_and_exports(checkpoint, tmp_path):
    model = adapt(load(checkpoint(), **GPU), size=0.05).eval()
    model.save_pretrained(tmp_path / "adapter")
    again = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **GPU)
    assert torch.equal(logits(again), logits(model))
    export(again, tmp_path / "out", bits=8)
    wanted = logits(adapt(reload(checkpoint()), size=0.05).eval())
    assert relative_error(logits(load(tmp_path / "out", **GPU)), wanted) < 0.05
