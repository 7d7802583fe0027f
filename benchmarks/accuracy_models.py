"""Output error of the default config and of NF4, on real models of every kind and on real inputs.

python benchmarks/accuracy_models.py wiki.test.raw --sounds *.wav --pictures *.png
"""

import argparse
import sys
import warnings
import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from accuracy_peers import nf4
from PIL import Image
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoTokenizer, PreTrainedModel

from dynquant_hf import DynQuantConfig, report
from dynquant_hf.calibrate.running import kl_divergence
from dynquant_hf.plan.select import select

PARAGRAPHS, WORDS = 16, 60
Batches = list[dict[str, Tensor]]


@dataclass
class Data:
    paragraphs: list[str]
    sounds: list[Any]
    pictures: list[Image.Image]


def texts(model: PreTrainedModel, data: Data) -> Batches:
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    return [dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False)) for text in data.paragraphs]


def summaries(model: PreTrainedModel, data: Data) -> Batches:
    """The decoder reads the original's own summary of each paragraph."""
    batches = texts(model, Data([f"summarize: {text}" for text in data.paragraphs], [], []))
    return [each | {"decoder_input_ids": model.generate(**each, max_new_tokens=24)[:, :-1]} for each in batches]


def speech(model: PreTrainedModel, data: Data) -> Batches:
    """A decoder reads the original's transcript."""
    extractor = AutoFeatureExtractor.from_pretrained(model.name_or_path)
    batches = [dict(extractor(sound, sampling_rate=16000, return_tensors="pt")) for sound in data.sounds]
    for batch in batches if model.config.is_encoder_decoder else ():
        written = model.generate(**batch, language="en", return_dict_in_generate=True).sequences
        batch["decoder_input_ids"] = written[:, :-1]
    return batches


def pixels(picture: Image.Image, size: int, mean: Any, deviation: Any) -> Tensor:
    values = torch.frombuffer(bytearray(picture.resize((size, size)).tobytes()), dtype=torch.uint8).view(size, size, 3)
    return ((values / 255 - torch.tensor(mean)) / torch.tensor(deviation)).permute(2, 0, 1)[None]


def images(model: PreTrainedModel, data: Data) -> Batches:
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(model.name_or_path)
    return [
        {"pixel_values": pixels(each, 224, settings["image_mean"], settings["image_std"])} for each in data.pictures
    ]


def quarters(model: PreTrainedModel, data: Data) -> Batches:
    """A classifier makes one prediction for each picture, so a few pictures give a rough score."""
    pieces = [
        each.crop((x * each.width // 2, y * each.height // 2, (x + 1) * each.width // 2, (y + 1) * each.height // 2))
        for each, x, y in product(data.pictures, (0, 1), (0, 1))
    ]
    return images(model, Data([], [], pieces))


def descriptions(model: PreTrainedModel, data: Data) -> Batches:
    """SmolVLM reads a picture as one tile, and then the original's description of it."""
    tokenizer, batches = AutoTokenizer.from_pretrained(model.name_or_path), []
    picture = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    prompt = f"<|im_start|>User:{picture}Describe this picture in detail.<end_of_utterance>\nAssistant:"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    for each in data.pictures[:3]:
        values = pixels(each, 512, 0.5, 0.5)[None]
        written = model.generate(input_ids=ids, pixel_values=values, max_new_tokens=40, do_sample=False)
        answer = torch.arange(ids.shape[1] - 1, written.shape[1] - 1)
        batches.append({"input_ids": written, "pixel_values": values, "logits_to_keep": answer})
    return batches


@dataclass
class Case:
    name: str
    auto: str
    inputs: Callable[[PreTrainedModel, Data], Batches]
    options: dict[str, Any] = field(default_factory=dict)


TABLE = {"quantize_embeddings": True}
CASES = {
    "whisper-tiny": Case("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", speech),
    "whisper-base": Case("openai/whisper-base", "AutoModelForSpeechSeq2Seq", speech),
    "wav2vec2": Case("facebook/wav2vec2-base-960h", "AutoModelForCTC", speech),
    "flan-t5": Case("google/flan-t5-small", "AutoModelForSeq2SeqLM", summaries),
    "flan-t5+table": Case("google/flan-t5-small", "AutoModelForSeq2SeqLM", summaries, TABLE),
    "t5": Case("google-t5/t5-small", "AutoModelForSeq2SeqLM", summaries),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", texts),
    "distilbert": Case("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", texts),
    "sst-2": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification", texts
    ),
    "ner": Case("dslim/bert-base-NER", "AutoModelForTokenClassification", texts),
    "dinov2": Case("facebook/dinov2-small", "AutoModel", images),
    "vit": Case("google/vit-base-patch16-224", "AutoModelForImageClassification", images),
    "vit-quarters": Case("google/vit-base-patch16-224", "AutoModelForImageClassification", quarters),
    "smolvlm": Case("HuggingFaceTB/SmolVLM-256M-Instruct", "AutoModelForImageTextToText", descriptions),
    "gpt2+table": Case("openai-community/gpt2", "AutoModelForCausalLM", texts, TABLE),
}


def load(case: Case, **options: Any) -> PreTrainedModel:
    return getattr(transformers, case.auto).from_pretrained(case.name, dtype=torch.float32, device_map="cpu", **options)


def outputs(model: PreTrainedModel, batches: Batches) -> list[Tensor]:
    return [model(**batch)[0] for batch in batches]


def error(case: Case, wanted: list[Tensor], found: list[Tensor]) -> float:
    """The KL divergence of a model with a head, and otherwise the relative error of the last hidden states."""
    if case.auto != "AutoModel":
        return kl_divergence(wanted, found)
    theirs, ours = (torch.cat([each.flatten() for each in tensors]) for tensors in (wanted, found))
    return float(torch.dist(theirs, ours) / theirs.norm())


def round_to_nf4(model: PreTrainedModel, embeddings: bool) -> None:
    """The very matrices that we pack."""
    for target in select(model, None, (), embeddings).targets:
        for matrix in target.arrange(model.get_parameter(target.key).data):
            matrix.copy_(nf4(matrix.contiguous(), 4)[0])


def read_sound(path: Path) -> Any:
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (16000, 1, 2):
            raise SystemExit(f"{path} must be mono, with 16-bit samples at 16 kHz.")
        return (torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768).numpy()


def read_data(text: Path, sounds: list[Path], pictures: list[Path]) -> Data:
    long = [words for line in text.read_text(encoding="utf-8").splitlines() if len(words := line.split()) >= WORDS]
    paragraphs = [" ".join(words[:WORDS]) for words in long[:: max(1, len(long) // PARAGRAPHS)][:PARAGRAPHS]]
    return Data(paragraphs, [*map(read_sound, sounds)], [Image.open(path).convert("RGB") for path in pictures])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--sounds", type=Path, nargs="+", required=True)
    parser.add_argument("--pictures", type=Path, nargs="+", required=True)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    data = read_data(arguments.text, arguments.sounds, arguments.pictures)
    transformers.logging.disable_progress_bar()
    print("| Model | Score | Our bits | Ours | NF4 | Ratio | Warnings |\n|---|---|--:|--:|--:|--:|--:|")
    for label in arguments.only:
        original = load(case := CASES[label])
        wanted = outputs(original, batches := case.inputs(original, data))
        round_to_nf4(original, case.options.get("quantize_embeddings", False))
        theirs = error(case, wanted, outputs(original, batches))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model = load(case, quantization_config=DynQuantConfig(**case.options))
        for each in said:
            print(f"{label}: {each.message}", file=sys.stderr)
        ours, bits = error(case, wanted, outputs(model, batches)), report(model).bits_per_weight
        score, count = (
            "Error" if case.auto == "AutoModel" else "KL",
            sum("dynquant_hf" in each.filename for each in said),
        )
        print(
            f"| {label} | {score} | {bits:.2f} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} | {count} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
