"""Models that write no text are probed on made-up inputs, or on the user's batches."""

import threading
import warnings
from itertools import pairwise

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel

from dynquant_hf import quantize, report
from dynquant_hf.calibrate.discovery import fill_made_up
from dynquant_hf.calibrate.isolation import PrivateRandomness
from dynquant_hf.calibrate.part import Outputs, Part, distance
from dynquant_hf.calibrate.running import LOGITS_AT_ONCE
from dynquant_hf.refine import compensation
from dynquant_hf.refine.trial import Trial
from tests.hf.test_architectures import config_for, small_config
from tests.models import load, reload, tiny_model, token_ids
from tests.weights import relative_error

# In layers this small, 4 bits with their scales take nearly this much.
ROOM = {"target_bits": 4.45}
SMALL_CONVOLUTIONS = {"conv_dim": (16, 16), "conv_kernel": (80, 8), "conv_stride": (80, 8)}
SMALL_CONVOLUTIONS |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def clip():
    parts = {"text_config": small_config("clip_text_model"), "vision_config": small_config("clip_vision_model")}
    return AutoConfig.for_model("clip", **{name: each.to_dict() for name, each in parts.items()}, projection_dim=64)


def qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    vision = {"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    text = small_config("qwen2_vl_text", rope_parameters=rope).to_dict()
    return AutoConfig.for_model("qwen2_vl", text_config=text, vision_config=vision)


MODELS = {
    "bert": ("AutoModel", lambda: config_for("bert")),
    "choices": ("AutoModelForMultipleChoice", lambda: config_for("bert")),
    "bart": ("AutoModelForSequenceClassification", lambda: config_for("bart")),
    "t5": ("AutoModelForSeq2SeqLM", lambda: config_for("t5")),
    "vit": ("AutoModelForImageClassification", lambda: config_for("vit")),
    "whisper": ("AutoModelForSpeechSeq2Seq", lambda: config_for("whisper")),
    "wav2vec2": ("AutoModelForCTC", lambda: small_config("wav2vec2", **SMALL_CONVOLUTIONS)),
    "clip": ("AutoModel", clip),
    "llava": ("AutoModelForImageTextToText", lambda: config_for("llava")),
    "qwen2_vl": ("AutoModelForImageTextToText", qwen2_vl),
}


def saved(kind, folder):
    auto, config = getattr(transformers, MODELS[kind][0]), MODELS[kind][1]()
    torch.manual_seed(0)
    (model := auto.from_config(config).eval()).save_pretrained(folder)
    return auto, model


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def calibrations(monkeypatch):
    """What each load has measured. No load may warn about it."""
    found, calibrate = [], quantize.calibrate
    monkeypatch.setattr(quantize, "calibrate", lambda *args: found.append(calibrate(*args)) or found[-1])
    monkeypatch.setattr("dynquant_hf.calibrate.discovery._MOST", 8)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(probed|far from)")
        yield found


@pytest.mark.parametrize("kind", MODELS)
def test_every_layer_is_measured(kind, tmp_path, calibrations):
    auto, _ = saved(kind, tmp_path)
    with torch.random.fork_rng():  # the constructor of wav2vec2 draws, even for a float load
        auto.from_pretrained(tmp_path)
        state = torch.get_rng_state()
    layers = report(load(tmp_path, auto, {"target_bits": 5})).layers
    unread = "model.vision_tower.encoder.layers.1."  # LLaVA takes its features from the block before the last
    assert {each.name for each in layers if not each.name.startswith(unread)} == set(calibrations[0].statistics)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("kind", "data", "used"),
    [
        ("vit", lambda: transformers.BatchFeature({"pixel_values": normal(5, 3, 16, 16)}), "pixel_values"),
        (
            "vit",
            lambda: [{"pixel_values": each.numpy(), "file": "a.png"} for each in normal(5, 3, 16, 16)],
            "pixel_values",
        ),
        ("vit", lambda: (each for each in normal(5, 1, 3, 16, 16)), "pixel_values"),
        ("clip", lambda: {"pixel_values": normal(5, 3, 16, 16)}, "pixel_values"),
        ("whisper", lambda: [{"input_features": normal(5, 4, 16)}], "input_features"),
        ("whisper", lambda: {"input_features": normal(5, 4, 16), "labels": token_ids(5, 9)}, "input_features"),
        (
            "llava",
            lambda: {"pixel_values": normal(5, 3, 16, 16), "input_ids": token_ids(5).index_fill(1, torch.arange(4), 2)},
            "pixel_values",
        ),
    ],
)
def test_a_models_own_inputs_are_used(kind, data, used, tmp_path, calibrations):
    auto, _ = saved(kind, tmp_path)
    load(tmp_path, auto, {"calibration": data(), "target_bits": 5})
    part = calibrations[0].parts[0]
    probed, held_out = (torch.cat([batch[used] for batch in each]) for each in (part.batches, part.held_out))
    given = normal(5, *probed.shape[1:]) if isinstance(data(), dict | list | transformers.BatchFeature) else None
    given = torch.cat(list(data())) if given is None else given
    assert not part.made_up and torch.equal(held_out, given[[1]]) and torch.equal(probed, given[[0, 2, 3, 4]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"pixel_values": normal(2, 3, 24, 24)}, "cannot be used on this model.*24"),
        ({"pixel_values": normal(2, 3, 16, 16) / 0}, "Batch 0 .*pixel_values must hold finite floats"),
        ({"input_values": normal(2, 800)}, "takes no input_values"),
        ({"input_features": normal(800)}, "not raw sound"),
        (["some text"], "reads pixel_values"),
        (__file__, "reads pixel_values.*what its processor returns"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(data, message, tmp_path):
    auto, _ = saved("vit", tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, auto, {"calibration": data})


@pytest.mark.parametrize(
    ("data", "advice", "instead"),
    [
        (["some text"], "or calibration='auto'", ["auto"]),
        ({"pixel_values": normal(2, 3, 24, 24)}, "Pass calibration='auto' or None", ["auto", None]),
    ],
)
def test_data_that_does_not_fit_can_be_done_without(data, advice, instead, tmp_path, calibrations):
    auto, original = saved("vit", tmp_path)
    with pytest.raises(ValueError, match=advice):
        load(tmp_path, auto, {"calibration": data})
    images = normal(4, 3, 16, 16)
    for each in instead:
        model = load(tmp_path, auto, {"calibration": each, "bits": 8})
        assert relative_error(model(images).logits, original(images).logits) < 0.05


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """An encoder whose output hardly depends on its first block."""
    path = tmp_path_factory.mktemp("lopsided")
    model = tiny_model().model
    for layer in (model.layers[0].mlp.down_proj, model.layers[0].self_attn.o_proj):
        layer.weight.data *= 0.01
    model.save_pretrained(path)
    return path, model


def test_made_up_inputs_move_bits_to_where_they_matter_but_by_one_at_most(lopsided):
    path, original = lopsided
    probed, blind = (load(path, AutoModel, ROOM | {"calibration": each}) for each in ("auto", None))
    assert probed.layers[0].mlp.up_proj.bits == min(layer.bits for layer in report(probed).layers) == 3
    ours, theirs = (relative_error(each(token_ids())[0], original(token_ids())[0]) for each in (probed, blind))
    assert ours < 0.7 * theirs


def test_widths_that_lose_on_held_out_inputs_give_way_to_the_even_one(lopsided, monkeypatch):
    monkeypatch.setattr(Trial, "distance", lambda *_: 0.1)
    assert min(layer.bits for layer in report(load(lopsided[0], AutoModel, ROOM)).layers) == 4


def test_a_model_that_runs_on_no_made_up_input_says_so_and_gets_the_even_width(lopsided, monkeypatch):
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda self, input_ids, boxes: None)
    with pytest.warns(UserWarning, match=r"cannot be probed.*TypeError.*\. Pass calibration=None"):
        assert min(layer.bits for layer in report(load(lopsided[0], AutoModel, ROOM)).layers) == 4


def test_a_model_that_refuses_made_up_images_is_probed_on_its_own(tmp_path, monkeypatch, calibrations):
    auto, model = saved("vit", tmp_path)
    images, forward = normal(5, 3, 16, 16) + 100, type(model).forward

    def picky(self, pixel_values, **kwargs):
        assert pixel_values.min() > 50
        return forward(self, pixel_values, **kwargs)

    monkeypatch.setattr(type(model), "forward", picky)
    monkeypatch.setattr("dynquant_hf.calibrate.calibration.entries", lambda draft: [Part(draft)])
    with pytest.warns(UserWarning, match="cannot be probed.*Pass some of its inputs as calibration"):
        load(tmp_path, auto, {"target_bits": 5})
    load(tmp_path, auto, {"target_bits": 5, "calibration": {"pixel_values": images}})
    assert [bool(each.statistics) for each in calibrations] == [False, True]


def test_sound_of_several_lengths_is_taken_once_it_is_padded(tmp_path, calibrations):
    auto, _ = saved("wav2vec2", tmp_path)
    processor = transformers.Wav2Vec2FeatureExtractor()
    sounds = [normal(length).numpy() for length in (6400, 8000, 7200)]
    with pytest.raises(ValueError, match="call the processor with padding=True"):
        load(tmp_path, auto, {"calibration": processor(sounds, sampling_rate=16000)})
    load(tmp_path, auto, {"calibration": processor(sounds, sampling_rate=16000, padding=True), "target_bits": 5})
    assert not calibrations[0].parts[0].made_up


def test_raw_sound_is_taken_once_the_processor_has_had_it(tmp_path, calibrations):
    auto, _ = saved("whisper", tmp_path)
    sound = normal(2560).numpy()
    with pytest.raises(ValueError, match="Pass what the model's processor returns, not raw sound"):
        load(tmp_path, auto, {"calibration": {"input_features": sound}})
    batch = transformers.WhisperFeatureExtractor(feature_size=4)(sound, sampling_rate=16000, max_length=len(sound))
    load(tmp_path, auto, {"calibration": batch, "bits": 8})
    assert torch.equal(calibrations[0].parts[0].batches[0]["input_features"][0], torch.tensor(batch.input_features[0]))


def test_only_a_multimodal_decoder_reads_its_text_behind_the_start_token(tmp_path):
    _, llava = saved("llava", tmp_path)
    llava.config.text_config.bos_token_id = 1
    texts = [torch.tensor([7, 8, 9]), torch.tensor([1, 5, 6])]
    assert Part.reading(llava, texts).batches[0]["input_ids"].tolist() == [[1, 7, 8], [1, 5, 6]]
    assert Part.reading(tiny_model(bos_token_id=1), texts).batches[0]["input_ids"].tolist() == [[7, 8, 9], [1, 5, 6]]


@torch.no_grad()
def test_a_tower_is_judged_by_what_the_decoder_reads(tmp_path):
    _, llava = saved("llava", tmp_path)
    batch = {"pixel_values": normal(1, 3, 16, 16)}
    (found,) = Part(llava.model, "get_image_features").run(batch).tensors
    assert torch.equal(found, llava.model.get_image_features(**batch, return_dict=True).pooler_output[0])


@torch.no_grad()
def test_made_up_answers_do_not_loop(tmp_path):
    _, model = saved("t5", tmp_path)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 100 * (torch.arange(logits.shape[-1]) == 9))
    fill_made_up(part := Part(model), torch.Generator().manual_seed(0), 1)
    for answer in part.batches[0]["decoder_input_ids"].tolist():
        assert answer[1:3] == [9, 9] and len(set(pairwise(answer))) == len(answer) - 1


def test_layers_with_far_more_inputs_than_sample_rows_get_no_error_feedback(tmp_path, monkeypatch):
    tiny_model(intermediate_size=512).model.save_pretrained(tmp_path)
    widths, fit = set(), compensation.fit_with_feedback
    monkeypatch.setattr(compensation, "fit_with_feedback", lambda w, *a, **k: widths.add(w.shape[2]) or fit(w, *a, **k))
    monkeypatch.setattr("dynquant_hf.calibrate.discovery._MOST", 4)  # three examples of 48 rows, and one held out
    load(tmp_path, AutoModel, {"target_bits": 5})
    assert widths == {AutoConfig.from_pretrained(tmp_path).hidden_size}


def test_a_large_vocabulary_is_scored_at_fewer_positions():
    model = tiny_model(vocab_size=2**17, hidden_size=8, max_position_embeddings=512)
    with torch.no_grad():
        outputs = Part(model, writes=True).run({"input_ids": (ids := token_ids(1, 256))})
        assert outputs.tensors[0].numel() == LOGITS_AT_ONCE and outputs.stride == 2
        torch.testing.assert_close(outputs.tensors[0], model(ids).logits[0, 1::2])


def test_a_single_score_near_zero_does_not_decide_the_distance():
    hidden, score = normal(30, 10), torch.tensor([1e-6])
    found = distance([Outputs([score, hidden], False)], [Outputs([score + 1, 1.1 * hidden], False)])
    assert found == pytest.approx(0.1)


def test_private_draws_repeat_and_leave_other_threads_alone():
    def draws():
        with PrivateRandomness():
            other = threading.Thread(target=lambda: theirs.append(torch.rand(3)))
            other.start(), other.join()
            return torch.cat([torch.rand(2), torch.nn.Linear(2, 1).weight[0], torch.nn.init.normal_(torch.empty(2))])

    theirs = []
    torch.manual_seed(5)
    assert torch.equal(draws(), draws())
    assert torch.equal(torch.cat(theirs), torch.rand(6, generator=torch.Generator().manual_seed(5)))


def test_a_t5_whose_head_is_stored_apart_packs_both_and_reloads(tmp_path):
    auto, original = saved("t5", tmp_path)
    original.lm_head.weight = torch.nn.Parameter(normal(256, 64))
    original.save_pretrained(tmp_path)
    options = {"bits": 8, "group_size": 64, "quantize_embeddings": True, "calibration": None}
    load(tmp_path, auto, options).save_pretrained(tmp_path / "packed")
    model = reload(tmp_path / "packed", auto)
    for name in ("lm_head", "shared", "decoder.embed_tokens"):
        assert relative_error(model.get_submodule(name).dequantize(), original.get_submodule(name).weight) < 0.01
