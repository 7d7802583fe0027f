"""An interrupted merge or initialisation leaves the adapted model exactly as it was."""

import copy

import pytest
import torch
from peft import get_peft_model

from dynquant_hf import init_lora_from_residual, merge_lora
from tests.interrupts import calls_made
from tests.lora.adapters import adapt, lora, nudge, packed
from tests.models import logits, token_ids

TEXT = token_ids(2, 8, seed=1)
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": True}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def state(model):
    flags = [(name, type(each), each.training, len(each._forward_pre_hooks)) for name, each in model.named_modules()]
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    values = {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}
    return flags, trainable, values, model.config.to_dict(), logits(model).tolist(), torch.is_grad_enabled()


def changes_the_model(frame):
    return frame.f_code.co_name in ("take_over", "_replace_module", "enable_adapters", "merge", "unmerge", "_assign")


def check_every_moment(model, work):
    before, twin = state(model), copy.deepcopy(model)
    work(twin)
    first, second = copy.deepcopy(model), copy.deepcopy(model)
    steps, total = calls_made(lambda: work(first), counted=changes_the_model), calls_made(lambda: work(second))
    moments = [(stop, changes_the_model) for stop in range(1, steps + 1)]
    moments += [(int(total * share), lambda frame: True) for share in (0.2, 0.5, 0.8, 0.9)]
    for stop, counted in moments:
        assert calls_made(lambda: work(model), stop, counted) is None
        assert state(model) == before, (stop, counted)
    work(model)
    assert state(model) == state(twin) != before


@pytest.mark.parametrize("already_merged", [False, True])
def test_an_interrupted_merge(checkpoint, already_merged):
    start = packed(checkpoint(**SMALL, attention_bias=True), modules_to_not_convert=("up_proj",))
    targets = ["q_proj", "up_proj"] + ["embed_tokens"] * (not already_merged)
    model = adapt(start, lora(target_modules=targets, modules_to_save=["norm"]))
    if already_merged:
        model.merge_adapter()
    check_every_moment(model.train(), lambda each: merge_lora(each, calibration=TEXT))


def test_an_interrupted_merge_of_an_adapter_that_transformers_added(checkpoint):
    model = packed(checkpoint(**SMALL))
    model.add_adapter(lora(target_modules=["q_proj"]))
    check_every_moment(nudge(model), lambda each: merge_lora(each, calibration=None))


def test_an_interrupted_initialisation(checkpoint):
    model = get_peft_model(packed(checkpoint(**SMALL)), lora(target_modules=["q_proj", "up_proj"], use_dora=True))
    check_every_moment(model, lambda each: init_lora_from_residual(each, calibration=TEXT))
