"""Calibration samples: cut from a text, or written by the model."""

import json
import tracemalloc

import pytest
import torch
from transformers import AutoTokenizer

from quantplug import OptionError
from quantplug.hf.calibration import samples
from quantplug.hf.calibration.samples import read_samples, write_samples
from tests.support import SMOLLM, tiny_llama

CPU = torch.device("cpu")
LINES = [f"Line {number} costs {number} €,\u2028or more." for number in range(400)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    tokenizer, folder = AutoTokenizer.from_pretrained(SMOLLM), tmp_path_factory.mktemp("texts")
    with torch.device("meta"):
        model = tiny_llama(vocab_size=len(tokenizer), max_position_embeddings=16)

    def read(name, content, **options):
        if content is not None:
            (folder / name).write_bytes(content.encode())
        return tokenizer.batch_decode(read_samples(str(folder / name), model, tokenizer, **options))

    return read


@pytest.mark.parametrize(("name", "spell"), [("a.txt", str), ("a.jsonl", lambda line: json.dumps({"text": line}))])
def test_a_file_as_windows_saves_it_gives_the_same_samples(read, name, spell):
    clean = read(name, "\n".join(map(spell, LINES)))
    assert len(clean) == 192 and clean[0].startswith("Line 0 costs 0 €")
    assert "Line 39" in "".join(clean) and " 37" in clean[15]  # the first 16 span the file
    assert read(name, "\ufeff\r\n" + "\r\n".join(map(spell, LINES)) + "\r\n\r\n") == clean


def test_json_lines_hold_texts_or_chats(read):
    bare = "\n\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)
    assert read("a.jsonl", bare) == read("a.txt", "\n\n".join(LINES))
    chats = [[{"role": "system", "content": line}] for line in LINES]
    windows = read("a.jsonl", "\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert windows[0].startswith("<|im_start|>system\nLine 0")
    assert windows == read("a.jsonl", "\n".join(map(json.dumps, chats)))


def test_a_long_file_is_sampled_evenly_and_a_short_one_warned_of(read, monkeypatch, caplog):
    monkeypatch.setattr(samples, "_EXCERPT_CHARACTERS", 512)
    words = ["north", "south", "under", "above"]
    windows = read("a.txt", "".join(f" {word}" * 50_000 for word in words))
    assert all(46 <= sum(word in window for window in windows) <= 50 for word in words) and not caplog.text
    assert read("a.jsonl", "\n".join(map(json.dumps, LINES * 20))) == read("a.txt", "\n\n".join(LINES * 20))
    assert len(read("a.txt", " word" * 330)) == 20 and "has 330 tokens; 3072, or 'self'" in caplog.text


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_the_file_is_never_held_whole(read, name, monkeypatch):
    monkeypatch.setattr(samples, "_EXCERPT_CHARACTERS", 512)
    content = json.dumps(["some words " * 200] * 4000)  # It is one line.
    expected = read(name, content)
    tracemalloc.start()
    try:
        assert read(name, None) == expected
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()


def test_the_count_and_the_length_can_be_chosen(read):
    assert read("a.txt", " a" * 8 + " b" * 8 + " c" * 8, count=3, length=4) == ["a a a a", " b" * 4, " c" * 4]
    assert len(read("a.txt", "\n".join(LINES), count=300)) == 300
    assert write_samples(tiny_llama(), None, CPU, 0, count=3, length=9).shape == (3, 9)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (" \n", {}, "has 0 tokens, but calibration needs 256"),
        ("", {}, "has 0 tokens"),
        ("Too short", {}, "has 2 tokens"),
        (" word" * 330, {"count": 21}, "needs 336 for 21 samples"),
        ("", {"count": 0}, "number of samples must be a whole number of at least 1"),
        ("", {"length": 3}, "length must be a whole number of at least 4"),
        ("", {"length": 17}, "more than the 16"),
    ],
    ids=range(7),
)
def test_what_cannot_give_samples_is_refused(read, content, options, cause):
    with pytest.raises(OptionError, match=cause):
        read("a.txt", content, **options)
