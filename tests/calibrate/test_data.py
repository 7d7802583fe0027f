"""The user's data in each of its forms gives the same tokens, or a message that names the cause."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from dynquant_hf import evaluate
from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.files import read_samples
from tests.models import load, logits, tiny_model, word_tokenizer

TEXTS, IDS = ["w5 w6 w7", "w8 w9"], [[5, 6, 7], [8, 9]]
CHAT = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]


@pytest.fixture(scope="module")
def read():
    model, tokenizer = tiny_model(), word_tokenizer()
    return lambda data, tokens=99: sorted(ids.tolist() for ids in token_sequences(data, model, tokens, 8, tokenizer))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (TEXTS, IDS),
        (iter(["", *TEXTS, None, " "]), IDS),
        (IDS, IDS),
        (IDS[0], IDS[:1]),
        (torch.tensor(IDS[0]), IDS[:1]),
        (np.array([[5, 6], [8, 9]]), [[5, 6], [8, 9]]),
        (
            {"input_ids": torch.tensor([[5, 6, 7], [0, 8, 9]]), "attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])},
            IDS,
        ),
        ([torch.tensor(IDS[:1]), torch.tensor(IDS[1:])], IDS),
        ([{"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids))} for ids in IDS], IDS),
        (torch.utils.data.DataLoader([{"input_ids": torch.tensor([5, 6]), "label": 1}] * 3, 2), [[5, 6]] * 3),
        ([{"id": "w8 w9", "conversations": CHAT}], [[1, 5, 2, 1, 6, 2]]),
        (CHAT, [[1, 5, 2, 1, 6, 2]]),
        ([{"messages": CHAT}, CHAT[:1]], [[1, 5, 2], [1, 5, 2, 1, 6, 2]]),
        ([{"prompt": "w5 w6 ", "completion": "w7"}, {"sentence": "w8 w9", "label": 1}], IDS),
    ],
)
def test_forms(read, data, expected):
    assert read(data) == expected


def test_a_dataset(read):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": TEXTS, "category": ["a", "b"]})
    assert read(data) == read(data["text"]) == read(data.to_iterable_dataset()) == read(data.to_pandas()) == IDS
    with pytest.raises(ValueError, match=r"'train', 'test'.*just one"):
        read(datasets.DatasetDict(train=data, test=data))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\nw5 w6 w7 \n\n\nw8 w9", [[5, 6, 7, 8, 9]]),
        ("a.jsonl", '{"text": "w5 w6 w7"}\n\n"w8 w9"\n', IDS),
        ("a.json", '[\n{"text": "w5 w6 w7"},\n{"input_ids": [8, 9]}]', IDS),
        ("a.json", '{"text": ["w5 w6 w7",\n"w8 w9"]}', IDS),
        ("a.json", '{\n  "text": "w5 w6 w7"\n}{\n  "text": "w8 w9"\n}\n', IDS),
        ("a.csv", 'id,text\n1,"w5 w6\nw7"\n\n,\n2,w8 w9\n', IDS),
        ("a.CSV", "sep=;\nMy export\n\n Text ;cost\nw5 w6 w7;1,5\nw8 w9;2,5\n", IDS),
        ("a.csv", "label\ttext\nx\tw5 w6 w7\ny\tw8 w9", IDS),
        ("a.csv", "text\nw5, w6\n", [[5, 0, 6]]),
    ],
)
def test_files_as_people_save_them(read, tmp_path, name, content, expected, newline, encoding):
    (tmp_path / name).write_bytes(content.replace("\n", newline).encode(encoding))
    assert read(tmp_path / name) == read(str(tmp_path / name)) == read([str(tmp_path / name)]) == expected


@pytest.mark.parametrize("text", ["é", "café", "“5 €” — naïve", "Ã© \x1b[0m é", "charset=windows-1252 é"])
def test_short_and_odd_texts_keep_their_characters(tmp_path, recwarn, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (path := tmp_path / "a.txt").write_text(text, encoding=encoding)
        assert read_samples(path) == [text]
    assert ["read as cp1252" in str(warning.message) for warning in recwarn] == [True]


def test_a_byte_that_windows_1252_lacks_does_not_stop_the_read(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"caf\xe9 \x81 noir")
    with pytest.warns(UserWarning, match="save it as UTF-8"):
        assert read_samples(path) == ["café \x81 noir"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "a.txt is empty"),
        ("a.csv", "text\n", "a.csv is empty"),
        ("a.csv", "question,answer\nw5,w6\n", "no column called 'text'.*question,answer"),
        ("a.csv", "text,label\nw5, w6,x\n", "line 2: 3 fields"),
        ("a.csv", 'text,label\n"w5 w6,x\nw7,y\n', "quotation marks"),
        ("a.jsonl", '{"text": "w5 w6"}\n{text}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"question": "w5", "answer": "w6"}', r"which of the columns \['question', 'answer'\]"),
        ("a.xlsx", "PK", "no known kind"),
    ],
)
def test_a_bad_file_names_the_cause(read, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        ("some words", "not a file"),
        (["train.txt"], "not a file"),
        (iter([]), "read only once"),
        ([{"id": "w8 w9", "conversations": [{"from": "human", "value": "w5"}]}], "which of the columns"),
        ([[5, 256]], "id 256"),
        ([[0.5, 1.5]], "integer"),
        (3, "int is not"),
    ],
)
def test_bad_data_names_the_cause(read, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(data)


def test_the_draw_covers_sorted_data(read):
    sequences = read([[token] * 30 for token in range(3, 203)], tokens=160)
    assert 160 <= sum(map(len, sequences)) < 168
    assert len({ids[0] for ids in sequences}) == len(sequences)
    assert sequences[0][0] < 50 < 150 < sequences[-1][0]


def test_text_calibrates_for_that_text(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="needs a tokenizer"):
        load(checkpoint(), options={"calibration": TEXTS})
    original = tiny_model()
    original.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="only 5 tokens"):
        from_text, from_ids = (load(tmp_path, options={"calibration": data}) for data in (TEXTS, IDS))
    assert torch.equal(logits(from_text), logits(from_ids))
    assert evaluate(from_text, original, IDS).kl < evaluate(load(tmp_path), original, IDS).kl
    assert load(tmp_path, AutoModel, options={"calibration": TEXTS}).is_quantized


@pytest.mark.parametrize("path", ["data/wiki_test", "my notes.txt", "~/missing.raw"])
def test_a_mistyped_path_is_not_scored_as_text(path):
    with pytest.raises(ValueError, match="not a file"):
        evaluate(tiny_model(), tiny_model(), path, tokenizer=word_tokenizer())
