from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys

import pytest

from ipubench.errors import InputError
from ipubench.workloads.conformer.corpus.listing import Listing, read_span
from ipubench.workloads.conformer.corpus.shards import count_utterances, read_shard
from ipubench.workloads.conformer.corpus.utterance import Unreadable
from tests.workloads.conformer.speech.corpora import ROOT, SKIP, Corpus, write_tar


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


def entries_of(path):
    return [entry for entry, _ in read_shard(str(path), "here")]


def count(config):
    return count_utterances(Listing(config))


def test_counting_needs_no_torch():
    code = "import sys, ipubench.workloads.conformer.corpus.shards; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "app", timeout=60).returncode == 0


@pytest.mark.parametrize("name", [None, "nowhere.list", ".", "data.list"])
def test_no_corpus_says_how_to_use_synthetic_data(corpus, monkeypatch, name):
    monkeypatch.chdir(corpus.line("").folder)
    with pytest.raises(InputError, match=r"--train_dataset\.use_generated_data true"):
        count(corpus.config({"train_dataset.data_list": name}))


@pytest.mark.parametrize(
    "name", ["s3://bucket/a.tar", "file:///a.wav", "sox a.sph -t wav - | ", "pipe:cat a"]
)
@pytest.mark.parametrize("mode", ["raw", "shard"])
def test_a_url_or_command_is_refused_anywhere_even_when_skipping(corpus, name, mode):
    corpus.mode = mode
    corpus.line("\n" * 20_000 + (name if mode == "shard" else json.dumps({"wav": name, "txt": "a"})))
    with pytest.raises(InputError, match=r"line 20001: .* is a URL or a command"):
        count(corpus.config(SKIP))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"wav": "a.wav", "tx', "not a JSON object"),
        ("shards/0.tar", "data_mode to shard"),
        ("[1]", '"wav"'),
        ('{"wav": "a.wav", "text": "a"}', '"txt"'),
        ('{"wav": "a.wav", "txt": "a", "start": "soon"}', "start is 'soon'"),
        ('{"wav": "a.wav", "txt": "a", "end": NaN}', "end is nan"),
        ('{"wav": "a.wav", "txt": "a", "start": 2, "end": 1}', "before start"),
    ],
)
def test_a_bad_line_is_named_unless_skipped(corpus, line, message):
    corpus.add().line("").line(line)
    with pytest.raises(InputError, match=f"data.list, line 3: .*{message}"):
        count(corpus.config())
    assert count(corpus.config(SKIP)) == 2


@pytest.mark.parametrize(
    ("data", "mode", "message"),
    [
        pytest.param("{}".encode("utf-16"), "raw", "UTF-8", id="utf-16"),
        pytest.param(b"x" * 2**21, "raw", "line 1: longer than", id="endless-line"),
        pytest.param(b'{"wav": "a.wav"}', "shard", "data_mode to raw", id="wrong-mode"),
    ],
)
def test_another_kind_of_file_is_refused(corpus, data, mode, message):
    corpus.list.write_bytes(data)
    with pytest.raises(InputError, match=message):
        count(corpus.config({"train_dataset.data_mode": mode}))


def test_paths_are_tried_in_the_working_directory_and_then_beside_the_list(tmp_path, monkeypatch):
    here, there = tmp_path / "here", tmp_path / "there"
    here.mkdir(), there.mkdir()
    corpus = Corpus(there).add(name="both.wav").add(name="a|b.wav").add(None, name="above.wav")
    (here / "both.wav").touch(), (tmp_path / "above.wav").touch()
    monkeypatch.chdir(here)
    listing = Listing(corpus.config())
    assert [listing.utterance(i).path for i in (0, 1)] == [str(here / "both.wav"), str(there / "a|b.wav")]
    with pytest.raises(Unreadable) as error:
        listing.utterance(2)
    assert f"looked in {here} and in {there}. It is in {tmp_path}" in str(error.value)


def test_a_long_list_is_held_as_offsets(corpus):
    corpus.add(txt="first")
    lines = (json.dumps({"wav": "0.wav", "txt": f"语 {i}"}, ensure_ascii=False) for i in range(50_000))
    listing = Listing(corpus.line("\n".join(lines)).config())
    assert len(listing) == 50_001 and listing.utterance(50_000).text == "语 49999"
    assert len(pickle.dumps(listing)) < 13 * len(listing)


def test_few_shards_are_counted_exactly(corpus):
    assert count(corpus.add_shard("abc").add_shard("de", "w:gz").config()) == 5


def test_many_shards_are_estimated_without_reading_them_all(corpus):
    corpus.add_shard("a" * 500, seconds=0).line("\n".join(["0.tar"] * 2999))
    assert count(corpus.config()) == pytest.approx(1_500_000, rel=0.02)


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_members_pair_by_stem_in_any_order(tmp_path, mode):
    members = [
        ("d/a.1.wav", b"A"),
        ("d/._a.1.wav", b"macOS"),
        ("d/b 二.FLAC", b"B"),
        ("d/a.1.json", b"{}"),
        ("d/b 二.txt", "\ufeff二".encode()),
        ("d/a.1.txt", b"one"),
    ]
    write_tar(tmp_path / "shard", members, mode)
    found = [(u.text, u.data or read_span(u.path, *u.member)) for u in entries_of(tmp_path / "shard")]
    assert found == [("二", b"B"), ("one", b"A")]
    assert os.listdir(tmp_path) == ["shard"]


@pytest.mark.parametrize(
    ("members", "reason", "message"),
    [
        ([("a.wav", b"A")], "unpaired", "a.wav has no transcript"),
        ([("a.txt", b"a")], "unpaired", "a.txt has no audio"),
        ([("a.wav", b"A"), ("a.txt", b"\xff")], "damaged", "a.txt is not UTF-8"),
        ([("a.json", b"{}")], "damaged", "holds no utterances"),
    ],
)
def test_faults_in_a_shard_are_named(tmp_path, members, reason, message):
    write_tar(tmp_path / "shard", members)
    (fault,) = entries_of(tmp_path / "shard")
    assert fault.reason == reason and message in str(fault)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_shard_that_lost_data_is_always_reported(corpus, mode):
    path = corpus.add_shard("abc", mode, seconds=0.1).folder / "0.tar"
    whole = path.read_bytes()
    for size in range(0, len(whole.rstrip(b"\0")) - 256, 128):
        path.write_bytes(whole[:size])
        assert isinstance(entries_of(path)[-1], Unreadable), size
