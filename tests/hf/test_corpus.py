"""The text reader that calibration and `eval` share."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import threading
import zipfile
from pathlib import Path
from unittest import mock

import datasets
import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from quantplug import OptionError
from quantplug.hf.corpus import check_text_source, files, read_text, tokens
from quantplug.logs import log_once
from tests import hub as hub_module
from tests.support import SMOLLM

TEXTS = [f'Line {number}: "café", {number} €;\nor\u2028more.' for number in range(30)] + ["NA", "007", "2024-01-02"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JOINED = "\n\n".join(TEXTS)
CHAT = [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]
PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], delimiter=delimiter)
    writer.writeheader()
    for record in records:
        writer.writerow({key: json.dumps(cell) if isinstance(cell, list) else cell for key, cell in record.items()})
    return text.getvalue().encode()


def parquet(records):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content, row_group_size=8)
    return content.getvalue()


def zstd(content):
    with fsspec.open("memory://a.zst", "wb", compression="zstd") as file:
        file.write(content)
    return fsspec.filesystem("memory").cat("a.zst")


def archive(records):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as members:
        members.writestr("a.jsonl", json_lines(records[:1]))
        members.writestr("b.csv", table(records[1:]))
        members.writestr("README.md", "other")
        members.writestr("__MACOSX/._b.csv", "other")
    return content.getvalue()


CONTAINERS = {
    "a.jsonl": json_lines,
    "a.jl": json_lines,
    "a.jsonl.1": json_lines,
    "lines.json": json_lines,
    "lines.txt": json_lines,
    "lines": json_lines,
    "A [1].JSONL": json_lines,
    "array.json": lambda records: json.dumps(records).encode(),
    "pretty.json": lambda records: json.dumps(records, indent=2).encode(),
    "objects.json": lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}, indent=2).encode(),
    "a [1].jsonl.gz": lambda records: gzip.compress(json_lines(records)),
    "a.jsonl.bz2": lambda records: bz2.compress(json_lines(records)),
    "a.jsonl.zst": lambda records: zstd(json_lines(records)),
    "a.csv.xz": lambda records: lzma.compress(table(records)),
    "a.zip": archive,
    "a.csv": table,
    "excel.csv": lambda records: b"\xef\xbb\xbfsep=;\r\n" + table(records, ";"),
    "a.tsv": lambda records: table(records, "\t"),
    "a.parquet": parquet,
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(name, content, options=""):
        (tmp_path / name).write_bytes(content)
        return "".join(read_text(f"{tmp_path / name}{options}", tokenizer))

    return read


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_text(name, read, tokenizer, caplog):
    assert read(name, CONTAINERS[name](RECORDS)) == JOINED
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert read(name, CONTAINERS[name]([{"messages": CHAT}] * 3)) == "\n\n".join([chat] * 3)
    assert not caplog.text


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.parquet"])
def test_columns_are_named_where_none_is_known(name, read):
    content = CONTAINERS[name]([{"title": "x", "body": text} for text in TEXTS])
    with pytest.raises(OptionError, match=r"columns 'title', 'body'.*:column=NAME"):
        read(name, content)
    with pytest.raises(OptionError, match="columns 'title', 'body'"):
        read(name, content, ":column=bdy")
    assert read(name, content, ":column=body") == JOINED


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        {"conversation": CHAT, "prompt": "other"},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Add.\n\n1 2", "input": "", "output": 3},
        {"instruction": "Add.", "context": "1 2", "response": "3"},
        {"prompt": "Add.\n\n1 2", "completion": "3"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {
            "messages": [
                turn | {"content": [{"type": "image"}, {"type": "text", "text": turn["content"]}]} for turn in CHAT
            ]
        },
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "pretty.json"])
def test_every_layout_gives_the_same_chat(record, name, read, tokenizer):
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert read(name, CONTAINERS[name]([record])) == chat
    assert read(name, CONTAINERS[name]([record] * 2)) == f"{chat}\n\n{chat}"


def test_tool_calls_reach_the_template_alike_from_every_container(read, tokenizer, monkeypatch, tmp_path):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ [tools, messages] | tojson(sort_keys=True) }}")
    tools = [{"type": "function", "function": {"name": "add"}}]
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
    }
    records = [{"messages": [CHAT[0], call], "tools": tools}]
    datasets.Dataset.from_list(records, on_mixed_types="use_json").to_parquet(tmp_path / "mixed.parquet")
    contents = {name: CONTAINERS[name](records) for name in ("a.jsonl", "a.csv", "a.parquet")}
    contents["mixed.parquet"] = (tmp_path / "mixed.parquet").read_bytes()
    expected = call | {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    for name, content in contents.items():
        assert json.loads(read(name, content)) == [tools, [CHAT[0], expected]], name


def test_a_model_without_a_template_gets_paragraphs(read, tokenizer, monkeypatch, caplog):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    log_once.cache_clear()
    assert read("a.jsonl", json_lines([CHAT])) == "Add.\n\n1 2\n\n3" and "no chat template" in caplog.text


def test_bad_records_are_left_out_and_counted(read, caplog):
    bad = b'{"text": null}\n{"text": "\\ud800"}\n{"text": \n{"other": 1}\n{"messages": [1]}\n7\n'
    assert read("a.jsonl", json_lines(RECORDS[:2]) + bad + json_lines(RECORDS[2:])) == JOINED
    assert re.search(r"Left out 6 of the 39 records .* line 3 has no text", caplog.text)
    for name in ("array.json", "a.csv", "a.parquet"):
        caplog.clear()
        assert read(name, CONTAINERS[name]([{"id": 1, "text": None}, *RECORDS])) == JOINED
        assert "Left out 1 of the 34" in caplog.text
    assert read("a.csv", b'id,text\n1,cut, by a comma\n2,"a"b\n3,fine\n') == "fine" and "2 of the 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", "text".encode("utf-16"), "", "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "", "not UTF-8"),
        ("a.csv", "text\ncafé".encode("cp1252"), "", "not UTF-8"),
        ("a.json", b'[\n"fine",\n{"text": }\n]', "", "line 3 is not JSON"),
        ("a.json", b'["fine", "cut"', "", "is not JSON"),
        ("a.jsonl", b"plain text", "", "line 1 is not JSON"),
        ("a.jsonl.gz", gzip.compress(json_lines(RECORDS))[:-20], "", "cannot read"),
        ("a.jsonl.zst", zstd(json_lines(RECORDS))[:-20], "", "cannot read"),
        ("a.parquet", b"text", "", "cannot read"),
        ("a.xlsx", archive(RECORDS), "", "save it as UTF-8 text, JSON or CSV"),
        ("a.txt", b"text", ":column=body", "is plain text"),
        ("a.txt", b"text", ":split=test", "no subset or split"),
        ("a.txt", b"text", ":colum=body", "wrong option"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_source_is_refused(read, name, content, options, cause):
    with pytest.raises(OptionError, match=cause):
        read(name, content, options)


def test_a_space_after_a_comma_is_text_unless_the_header_has_one(read):
    assert read("a.csv", b'id, text\n1, "a, b"\n2, c\n') == "a, b\n\nc"
    assert read("a.csv", b"id,text\n1,  indented\n") == "  indented"


def test_a_closing_fence_is_text_unless_the_table_has_an_opening_one(read):
    assert read("a.csv", b"```csv\ntext\na\nb\n```\n") == "a\n\nb"
    assert read("a.csv", b"text\na\n```\n") == "a\n\n```"


def test_a_folder_gives_its_data_files_by_name(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    contents = {"a.txt": TEXTS[0].encode(), "b/1.jsonl": json_lines(RECORDS[1:9]), "c.parquet": parquet(RECORDS[9:])}
    for name, content in (contents | dict.fromkeys(["README.md", ".hidden.txt", "logo.png"], b"other")).items():
        (tmp_path / name).write_bytes(content)
    assert "".join(read_text(tmp_path, None)) == JOINED and "1 files of unknown kinds" in caplog.text
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    assert "".join(read_text(tmp_path / "saved", None)) == JOINED


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[json_lines(RECORDS)], daemon=True).start()
    check_text_source(pipe)
    assert "".join(read_text(pipe, None)) == JOINED


VALUES = st.recursive(
    st.text() | st.booleans(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4
)


@given(st.lists(VALUES, max_size=6), st.sampled_from([None, 1]), st.integers(1, 20))
def test_an_array_is_the_same_wherever_it_is_cut(values, indent, chunk):
    file = io.StringIO(json.dumps(values, indent=indent))
    with mock.patch.object(files, "_CHUNK_CHARACTERS", chunk):
        assert list(files._json_values(file.read(chunk), file)) == values


def sentencepiece_like(splits_words):
    """It marks the start of a text with a space, as Llama 2's does."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if splits_words:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(PROSE.splitlines(), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def test_chunks_give_the_tokens_of_the_whole_text(tokenizer, monkeypatch):
    text = PROSE + "<|im_start|>user\n" * 300 + "1234567" * 900 + "天地玄黄。" * 900 + " " * 5000 + PROSE
    for each in (tokenizer, sentencepiece_like(True), sentencepiece_like(False)):
        whole = each(text, add_special_tokens=False).input_ids
        for size in (2600, 3001):
            monkeypatch.setattr(tokens, "_CHUNK_CHARACTERS", size)
            assert tokens.first_tokens(each, text.splitlines(keepends=True)).tolist() == whole


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The small hub, serving datasets in place of models."""
    monkeypatch.setattr(hub_module, "_API", re.compile(hub_module._API.pattern.replace("models", "datasets")))
    monkeypatch.setattr(hub_module, "_FILE", re.compile("/datasets" + hub_module._FILE.pattern))
    with hub_module.running_hub(monkeypatch, tmp_path / "cache") as running:
        from huggingface_hub import constants

        settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_DATASETS_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": False}
        settings |= {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}  # These use other hosts.
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        yield running


def publish(hub, folder, contents):
    folder.mkdir()
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return hub.publish(f"owner/{folder.name}", folder)


def test_a_dataset_on_the_hub_has_subsets_and_splits(hub, tmp_path):
    configs = [
        {"config_name": "en", "data_files": [{"split": name, "path": f"{name}.parquet"} for name in ("train", "test")]},
        {"config_name": "de", "data_files": [{"split": "dev", "path": "de.parquet"}]},
    ]
    contents = {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}
    contents |= {"train.parquet": parquet(RECORDS), "test.parquet": parquet(RECORDS[:1])}
    name = publish(hub, tmp_path / "data", contents | {"de.parquet": parquet([{"satz": "Hallo"}])})
    for options, text in {
        "subset=en": JOINED,
        "split=test,subset=en": TEXTS[0],
        "subset=de,column=satz": "Hallo",
    }.items():
        assert "".join(read_text(f"{name}:{options}", None)) == text
    assert "".join(read_text(f"{tmp_path / 'data'}:subset=en,split=test", None)) == TEXTS[0]
    causes = {
        name: "subsets en, de",
        f"{name}:subset=fr": "subsets en, de",
        f"{name}:subset=en,split=dev": "splits train, test",
        "owner/absent": "no file, folder or dataset",
    }
    for source, cause in causes.items():
        with pytest.raises(OptionError, match=cause):
            check_text_source(source)
    cached = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not any(b"PAR1" in content or b"Line 0" in content for content in cached)


def test_a_large_dataset_on_the_hub_is_not_read_to_its_end(hub, tmp_path, caplog):
    shards = {f"train-{index}.jsonl.gz": gzip.compress(json_lines(RECORDS)) for index in range(2)}
    name = publish(hub, tmp_path / "large", shards | {"train-2.jsonl.gz": b"damaged"})
    text = "".join(read_text(name, None, hub_characters=len(JOINED) + 1))
    assert text == f"{JOINED}\n\n{TEXTS[0]}" and f"Only the first {len(text)} characters" in caplog.text
    with pytest.raises(OptionError, match="train-2"):
        list(read_text(name, None))


@pytest.mark.parametrize(
    "name", ["train.jsonl", "data/train.jsonl", "./data", "a/b/c", "", "tests/train.jsnl", "wikitext"]
)
def test_a_mistyped_file_is_refused_without_asking_the_hub(name, hub):
    with pytest.raises(OptionError, match="No such file or folder"):
        check_text_source(name)
    assert not hub.requests
