"""A data file as people save it gives the same tokens as a clean one, or a message that names the cause."""

import json
import re

import pytest

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.files import read_samples
from tests.calibrate.test_data import CHAT, IDS, TEXTS, Characters
from tests.models import tiny_model, word_tokenizer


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
    assert ["read as Windows-1252" in str(warning.message) for warning in recwarn] == [True]


def test_a_byte_that_windows_1252_lacks_does_not_stop_the_read(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\x93caf\xe9\x94 \x81 noir")
    with pytest.warns(UserWarning, match="save it as UTF-8"):
        assert read_samples(path) == ["“café” \x81 noir"]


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
        ("a.jsonl", '{"id": "w5", "pair": {"en": "w6 w7"}}', "a.jsonl, line 1: .* use 'id' or 'pair'"),
        ("a.jsonl", '{"source": "w5 w6", "body": {"en": "w6 w7 w8"}}', "use 'source' or 'body'"),
        ("a.jsonl", '{"label": "w5 w6", "body": null}', "only 'label' can be read"),
        ("a.jsonl", '{"ner_tags": [5, 6], "id": 1}', "only 'ner_tags' can be read"),
        ("a.jsonl", '{"text": "w5 w6"}\n\n{"text": true}', "a.jsonl, line 3: expected a text"),
        ("a.json", '["w5 w6", {"prompt": "w5", "completion": [6]}]', "a.json, record 2: its prompt"),
        ("a.jsonl", '{"input_ids": [5, 6], "attention_mask": 1}', "line 1: its attention_mask"),
        ("a.csv", "id,body,type\na,w5 w6 w7,text\nb,w8 w9 w5,mail\n", "no column called 'text'.*line 2"),
        ("a.csv", "1,w5 w6 w7,text\n2,w8 w9 w5,mail\n", "no column called 'text'.*line 1"),
        ("a.csv", 'text,label\nw5,x\n"w5" w6,x\n', "line 3: not valid CSV"),
        ("a.xlsx", "PK", "no known kind"),
    ],
)
def test_a_bad_file_names_the_cause(read, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "advice", "wrong", "right"),
    [
        ("a.csv", "question,answer\nw7,w5 w6\n", "Give the column with the samples that header", "answer", "text"),
        ("a.csv", "1,w5 w6,text\n2,w5 w6,mail\n", "that header, in the first line", "1,", "id,text,type\n1,"),
        ("a.csv", "text,text\nw5 w6,w7 w8\n", "rename all but one", ",text", ",other"),
        ("a.csv", "label,text\nx,w5 w6,w7\n", "Put quotation marks around", "w5 w6,w7", '"w5 w6,w7"'),
        ("a.csv", 'text,label\n"w5 w6,x\n', "check its quotation marks", "w6", 'w6"'),
        ("a.jsonl", '{"question": "w7", "answer": "w5 w6"}', "Call the one with the samples 'text'", "answer", "text"),
        ("a.jsonl", '{"id": "w7", "pair": {"en": "w5 w6"}}', "Call the one with the samples 'text'", "pair", "text"),
        ("a.jsonl", '{"tags": [5, 6], "id": 1}', "Call the one .* 'input_ids'", "tags", "input_ids"),
    ],
)
def test_a_file_that_is_mended_as_its_error_says_is_read(read, tmp_path, name, content, advice, wrong, right):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=advice):
        read(path)
    path.write_text(content.replace(wrong, right))
    assert {tuple(ids[:2]) for ids in read(path)} == {(5, 6)}


def test_a_file_that_is_saved_again_as_its_error_says_is_read(read, tmp_path):
    (path := tmp_path / "a.log").write_text(TEXTS[0], encoding="utf-16-le")
    with pytest.raises(ValueError, match="use a file ending in") as error:
        read(path)
    path = path.rename(path.with_suffix(re.search(r"ending in (\.\w+)", str(error.value))[1]))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read(path)
    path.write_text(TEXTS[0], encoding="utf-8")
    assert read(path) == IDS[:1]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt,completion\nIt is," here "\nIt is , there\n', ["It is here ", "It is  there"]),
        ("a.csv", 'id, text\n1, one\n2, " two, three"\n', ["one", " two, three"]),
        ("a.csv", 'id,text\n1, "one, two"\n', ["one, two"]),
        ("a.csv", "text  | id\none   | 1\n", ["one"]),
        ("a.csv", "Exported,today\ntext,id\nsome words,1\n", ["some words"]),
        ("a.csv", 'text,id\n"Hi, Bo\nbye",1\n', ["Hi, Bo\nbye"]),
        ("a.tsv", 'text\tid\n"Hi," she said\t1\n', ['"Hi," she said']),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tsay(""b"")"\n', ['if a:\n\tsay("b")']),
        ("a.jsonl", '{"text": 1984}', ["1984"]),
        ("a.txt", " \n\n  one  \n\n\ttwo\n \n", ["  one  \n\n\ttwo"]),
        ("a.jsonl", '{"text": "cut \\ud83d"}', ["cut \ufffd"]),
        ("a.jsonl", '{"body": "some words", "meta": {"url": "http://example.org/long/path"}}', ["some words"]),
        ("a.jsonl", '{"by": "an author", "text": "one"}\n{"by": "an author"}\n{"text": NaN}', ["one"]),
        ("a.jsonl", '{"text": null, "prompt": "one", "completion": " two"}', ["one two"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_text_arrives_unaltered(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    token_sequences(tmp_path / name, tiny_model(), 999, 32, tokenizer := Characters())
    assert sorted(filter(None, tokenizer.texts)) == sorted(expected)


@pytest.mark.parametrize("separator", "\t,")
def test_stray_quotation_marks_do_not_swallow_rows(tmp_path, separator):
    (path := tmp_path / "a.tsv").write_text('text|id\n"Hi|1\nplain|2\n6 foot 2"|3\n'.replace("|", separator))
    with pytest.warns(UserWarning, match="a.tsv, lines 2 to 4: .* separate rows.* as JSON Lines"):
        assert [row["text"] for row in read_samples(path)] == ['"Hi', "plain", '6 foot 2"']
    text = '"Hi|1\nplain|2\n6 foot 2"'.replace("|", separator)
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": text, "id": 3}))
    assert [row["text"] for row in read_samples(path)] == [text]


def test_an_error_names_its_file_among_several(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    (tmp_path / "a.txt").write_text("w5 w6")
    (tmp_path / "b.jsonl").write_text(f'"w5 w6"\n{json.dumps({"messages": CHAT})}')
    with pytest.raises(ValueError, match=r"b\.jsonl, line 2: .*roles must alternate"):
        token_sequences([tmp_path / "a.txt", tmp_path / "b.jsonl"], tiny_model(), 99, 32, tokenizer)
