"""The user's data in each of its forms gives the same tokens, or a message that names the cause."""

import re
from itertools import repeat

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoModel, RobertaConfig

from dynquant_hf import evaluate
from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.given import read_given
from dynquant_hf.calibrate.source import UserData
from tests.models import load, logits, tiny_model, word_tokenizer

TEXTS, IDS = ["w5 w6 w7", "w8 w9"], [[5, 6, 7], [8, 9]]
CHAT = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]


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


def test_a_window_fits_a_model_whose_positions_start_behind_the_padding():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModel.from_config(RobertaConfig(vocab_size=256, max_position_embeddings=12, **sizes))
    longest = max(token_sequences(torch.arange(3, 99), model, 99), key=len)
    assert model(longest[None]).last_hidden_state.shape[1] == 10


@pytest.mark.filterwarnings("error::UserWarning")
def test_data_of_a_few_different_tokens_gets_a_warning():
    model = tiny_model(vocab_size=5000, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="only 2 different tokens"):
        read_given(UserData([[5, 6]] * 200), model, [], None, None)
    assert read_given(UserData([list(range(3, 403))]), model, [], None, None).sequences


@pytest.mark.filterwarnings("error::UserWarning")
def test_too_little_data_is_told_how_much_to_give():
    model = tiny_model(num_hidden_layers=1)
    with pytest.warns(UserWarning, match="only 5 tokens") as said:
        read_given(UserData(IDS), model, [], None, None)
    count = int(re.search(r"Give about (\d+)", str(said[0].message))[1])
    sequences = read_given(UserData(torch.arange(count) % 256), model, [], None, None).sequences
    assert sum(map(len, sequences)) == count


def test_a_dataset(read):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": TEXTS, "category": ["a", "b"]})
    assert read(data) == read(data["text"]) == read(data.to_iterable_dataset()) == read(data.to_pandas()) == IDS
    with pytest.raises(ValueError, match=r"'train', 'test'.*just one"):
        read(splits := datasets.DatasetDict(train=data, test=data))
    assert read(splits["train"]) == IDS


@pytest.mark.parametrize(
    ("column", "name", "expected"), [(TEXTS, "text", IDS), ([CHAT], "messages", [[1, 5, 2, 1, 6, 2]])]
)
def test_an_unknown_column_is_read_once_it_is_renamed_or_alone(read, column, name, expected):
    with pytest.raises(ValueError, match=f"Call the one .*'{name}'.* or pass that column alone"):
        read([{"question": "w3 w4", "answer": each, "second": each} for each in column])
    assert read([{"question": "w3 w4", name: each, "second": each} for each in column]) == read(column) == expected


def test_a_bare_text_and_a_spent_iterator_are_read_from_a_list(read):
    with pytest.raises(ValueError, match="texts go in a list"):
        read(TEXTS[0])
    assert read([TEXTS[0]]) == IDS[:1]
    read(once := iter(TEXTS))
    with pytest.raises(ValueError, match="read only once; pass a list"):
        read(once)
    assert read(texts := list(TEXTS)) == read(texts) == IDS


def test_a_tokenizer_with_no_template_takes_plain_texts():
    model, tokenizer = tiny_model(), word_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template; pass plain texts"):
        token_sequences(CHAT, model, 99, 8, tokenizer)
    assert token_sequences(TEXTS[:1], model, 99, 8, tokenizer)[0].tolist() == IDS[0]


def test_a_model_with_no_folder_is_not_told_to_save_a_tokenizer_there():
    with pytest.raises(ValueError, match="pass token ids, or load the model from a folder that has one"):
        token_sequences(TEXTS, model := tiny_model(), 99)
    assert token_sequences(IDS[:1], model, 99)[0].tolist() == IDS[0]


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


def test_long_documents_each_get_their_turn(read):
    for documents in ([[token] * 999 for token in range(10, 20)], [f"w{token} " * 999 for token in range(10, 20)]):
        sequences = read(documents, tokens=64)
        assert len({ids[0] for ids in sequences}) == len(sequences) >= 8


def test_samples_count_by_their_length(read):
    tokens = [token for ids in read([[5] * 30_000, *[[6, 6]] * 5000], tokens=800) for token in ids]
    assert len(tokens) >= 800 and 0.7 < tokens.count(5) / len(tokens) < 0.8


def test_all_of_small_data_is_drawn_once(read):
    ids = list(range(3, 253))
    assert [token for window in read([ids[:203], ids[203:]], tokens=999) for token in window] == ids


def test_a_stream_is_drawn_from_whole_or_says_where_it_stopped(read):
    assert {ids[0] for ids in read([5 + index // 5000] * 8 for index in range(20_000))} == {5, 6, 7, 8}
    with pytest.warns(UserWarning, match="only its first 10,000 items"):
        assert read(repeat([5] * 2000), tokens=8) == [[5] * 8]
    assert {ids[0] for ids in read([[5] * 2000] * 10_000 + [[6] * 2000] * 10_000)} == {5, 6}


def test_few_rows_of_a_large_dataset_are_fetched(read):
    class Rows:
        fetched = 0

        def __len__(self):
            return 10**9

        def __iter__(self):
            raise NotImplementedError

        def __getitem__(self, index):
            self.fetched += 1
            return {"input_ids": [5 + index // 10**8] * 8}

    rows = Rows()
    assert {ids[0] for ids in read(rows, tokens=200)} == set(range(5, 15))
    assert rows.fetched < 1200


class Characters:
    """A tokenizer that shows what it is given."""

    chat_template = "any"

    def __init__(self):
        self.texts = []

    def __call__(self, text, **options):
        self.texts.append(text)
        return {"input_ids": [ord(each) % 256 for each in text]}

    def apply_chat_template(self, messages, **options):
        return "".join(message["content"] for message in messages)


@pytest.mark.parametrize("book", ["A line of a book.\n" * 50_000, "天地玄黄" * 200_000], ids=["lines", "unbroken"])
@pytest.mark.parametrize("form", [str, lambda text: {"text": text}, lambda text: [{"role": "user", "content": text}]])
def test_little_more_is_tokenized_than_is_drawn(book, form):
    tokenizer = Characters()
    assert sum(map(len, token_sequences([form(book)], tiny_model(), 256, 32, tokenizer))) >= 256
    assert sum(map(len, tokenizer.texts)) < 30 * 256


def test_the_pieces_of_a_long_text_make_up_the_text(tmp_path):
    text = "".join(f"{index}\tends  \n\n    {'x' * (index % 300)} é " for index in range(0, 999, 7))
    (path := tmp_path / "a.md").write_text(text, encoding="utf-8")
    token_sequences(path, tiny_model(), 10**6, 32, tokenizer := Characters())
    assert len(tokenizer.texts) > 20 and all(piece in text for piece in tokenizer.texts)
    assert sorted("".join(tokenizer.texts)) == sorted(text.rstrip())


def test_every_window_of_a_text_has_the_start_token():
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    sequences = token_sequences(["w5 " * 999], tiny_model(), 99, 8, tokenizer)
    assert {(int(ids[0]), *ids[1:].unique().tolist()) for ids in sequences} == {(1, 5)}


def test_a_column_of_single_words_is_doubted(read):
    with pytest.warns(UserWarning, match="taken from 'file', which holds single words"):
        read([{"file": "w5.w6", "score": 1}])


@pytest.mark.parametrize(
    "content",
    ["{{ message.content }}", "{{ '' + message.content }}", "{% for p in message.content %}{{ p.text }}{% endfor %}"],
)
def test_each_form_of_a_message_suits_each_kind_of_template(content):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}w1 " + content + " {% endfor %}"
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w5"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "tool_calls": []},
        {"role": "tool", "content": "w6"},
    ]
    (ids,) = token_sequences([chat], tiny_model(), 99, 32, tokenizer)
    assert ids.tolist() == [1, 5, 1, 1, 1, 6]


def test_a_chat_that_the_template_refuses_is_corrected_or_given_as_text():
    model, tokenizer = tiny_model(), word_tokenizer()
    check = "{% if messages[0].role != 'user' %}{{ raise_exception('the user must begin') }}{% endif %}"
    tokenizer.chat_template = check + tokenizer.chat_template
    with pytest.raises(ValueError, match=r"the user must begin\); correct it, or pass plain texts"):
        token_sequences([CHAT[::-1]], model, 99, 8, tokenizer)
    for data, expected in (([CHAT], [1, 5, 2, 1, 6, 2]), (TEXTS[:1], IDS[0])):
        assert token_sequences(data, model, 99, 8, tokenizer)[0].tolist() == expected


def test_text_calibrates_for_that_text(checkpoint, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)needs a tokenizer.*pass token ids, or save its tokenizer there"):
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
