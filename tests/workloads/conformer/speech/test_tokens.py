"""Word pieces and special tokens, with a SentencePiece model that the tests train."""

from __future__ import annotations

import json
import pickle

import pytest
import sentencepiece

from ipubench.config import nest
from ipubench.errors import InputError
from ipubench.workloads.conformer.speech.dataset import SpeechDataset
from tests.workloads.conformer.speech.corpora import BUNDLED, PLAIN, dropped, same, take

SENTENCES = [json.loads(line)["txt"] for line in (BUNDLED / "data.list").read_text("utf-8").splitlines()]
LONG = "the the the the the"


class Vocabulary:
    """A model and its dictionary, laid out as WeNet's LibriSpeech recipe does it, plus two Chinese characters."""

    def __init__(self, corpus, case=str.upper, kind="unigram"):
        self.corpus, self.path = corpus, corpus.folder / "pieces.model"
        with self.path.open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(case, SENTENCES),
                model_writer=file,
                model_type=kind,
                vocab_size=60,
                character_coverage=1.0,
                user_defined_symbols=[case("▁the")],
                num_threads=1,
                minloglevel=2,
            )
        self.model = sentencepiece.SentencePieceProcessor(model_file=str(self.path))
        pieces = sorted(map(self.model.id_to_piece, range(3, 60)))
        self.write_dictionary(["<blank>", "<unk>", "<sos/eos>", *pieces, "你", "好"])

    def write_dictionary(self, tokens):
        self.tokens = tokens
        self.corpus.dictionary.write_text(
            "".join(f"{token} {i}\n" for i, token in enumerate(tokens)), "utf-8"
        )

    def dataset(self, settings=()):
        own = {"vocab.bpe_model": str(self.path), "decoder.vocab_size": len(self.tokens)}
        return SpeechDataset(self.corpus.config({**PLAIN, **own, **dict(settings)}))

    def split(self, text):
        self.corpus.lines.clear()
        self.corpus.add(5).lines.clear()
        self.corpus.line(json.dumps({"wav": "0.wav", "txt": text}))
        (item,) = take(self.dataset({"encoder.max_len": 600, "decoder.max_len": 100}), 1)
        return [self.tokens[label] for label in item[4][: item[5] - 1]]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_transcripts_become_the_models_pieces_in_the_dictionarys_case(corpus, kind, case):
    vocabulary = Vocabulary(corpus, case, kind)
    for text in SENTENCES[:3]:
        expected = vocabulary.model.encode(case(text), out_type=str)
        assert vocabulary.split(f" {text.title()} ") == expected and len(expected) < len(text)
    assert vocabulary.dataset({"encoder.max_len": 600, "decoder.max_len": 100}).notes == []


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("你好 the 你", ["你", "好", "▁THE", "你"]),
        ("你the好", ["你", "▁THE", "好"]),
        ("你 \u3000好世界", ["你", "好", "<unk>", "<unk>"]),
        ("the\ud800", ["▁THE", "<unk>"]),
    ],
    ids=ascii,
)
def test_chinese_is_split_by_character_and_the_rest_into_pieces(corpus, text, tokens):
    assert Vocabulary(corpus).split(text) == tokens


def test_without_the_model_a_note_names_the_key(corpus):
    vocabulary = Vocabulary(corpus.add(1, LONG).add(1, "A"))
    by_character = vocabulary.dataset({"vocab.bpe_model": None})
    (note,) = by_character.notes
    assert "vocab.bpe_model" in note
    assert dropped(take(by_character, 1)) == {"filtered.too_many_tokens": 1}
    assert not dropped(take(vocabulary.dataset(), 2))


def test_if_splitting_by_character_filters_everything_the_error_names_the_key(corpus):
    with pytest.raises(InputError, match=r"(?s)too_many_tokens: 1.*vocab.bpe_model"):
        Vocabulary(corpus.add(1, LONG)).dataset({"vocab.bpe_model": None})


def test_the_command_finds_the_model_beside_the_config_and_stores_the_note(corpus, cli):
    vocabulary = Vocabulary(corpus.add(1, LONG).add(1, "A"))
    settings = {"decoder.vocab_size": len(vocabulary.tokens), "vocab.bpe_model": "../pieces.model"}
    (corpus.folder / "configs").mkdir()
    (corpus.folder / "configs/job.yaml").write_text(json.dumps(nest({**corpus.settings(), **settings})))
    words = "train", "--config=configs/job.yaml", "--benchmark.mode=loader", "--benchmark.steps=4"
    words += ("--train_iterator.num_workers=0",)
    pieces, characters = cli(*words).json, cli(*words, "--vocab.bpe_model=null").json
    assert not pieces["speech"]["filtered"] and "bpe_model" not in str(pieces["notes"])
    assert characters["speech"]["filtered"] and "vocab.bpe_model" in str(characters["notes"])


def test_a_dictionary_of_characters_gets_no_note(corpus):
    vocabulary = Vocabulary(corpus.add())
    vocabulary.write_dictionary(["<blank>", "<unk>", "[NOISE]", "▁", "a", "b", "OK", "<sos/eos>"])
    assert vocabulary.dataset({"vocab.bpe_model": None}).notes == []


def test_a_model_that_does_not_match_the_dictionary_gets_a_note(corpus):
    vocabulary = Vocabulary(corpus.add(1, LONG))
    vocabulary.write_dictionary(["<blank>", "<unk>", "<sos/eos>", "▁OTHER", "ING"])
    (note,) = vocabulary.dataset({"encoder.max_len": 200}).notes
    assert note.startswith("100% of the tokens") and "vocab.bpe_model" in note


@pytest.mark.parametrize(
    ("tokens", "sos_eos", "label"),
    [(["<sos/eos>", "a"], 2, 3), (["a", "<sos/eos>"], 3, 2), (["a", "<end>"], 3, 2)],
)
def test_sos_and_eos_are_the_dictionarys_own_or_else_its_last_id(corpus, tokens, sos_eos, label):
    vocabulary = Vocabulary(corpus.add(txt="a"))
    vocabulary.write_dictionary(["<blank>", "<unk>", *tokens])
    dataset = vocabulary.dataset({"vocab.bpe_model": None})
    (item,) = take(dataset, 1)
    assert (item[3][:2].tolist(), item[4][:2].tolist()) == ([sos_eos, label], [label, sos_eos])
    assert bool(dataset.notes) == ("<sos/eos>" not in tokens)


def test_a_word_piece_cannot_be_ctcs_blank(corpus):
    vocabulary = Vocabulary(corpus.add())
    vocabulary.write_dictionary(["▁THE", "<unk>", "<sos/eos>"])
    with pytest.raises(InputError, match="CTC's blank"):
        vocabulary.dataset()


def test_the_dataset_can_be_sent_to_a_spawned_worker(corpus):
    dataset = Vocabulary(corpus.add(1, LONG)).dataset()
    assert same(take(pickle.loads(pickle.dumps(dataset)), 1), take(dataset, 1))


@pytest.mark.parametrize("content", [None, b"", b"<unk>\t0\n<s>\t0\n", slice(-1000)], ids=repr)
def test_a_bad_model_file_is_explained(corpus, content):
    vocabulary = Vocabulary(corpus.add())
    whole = vocabulary.path.read_bytes()
    vocabulary.path.unlink()
    if content is not None:
        vocabulary.path.write_bytes(whole[content] if isinstance(content, slice) else content)
    with pytest.raises(InputError, match=r"vocab.bpe_model is .*pieces.model, which .*\.model file"):
        vocabulary.dataset()
