"""The dictionary and the CMVN statistics."""

from __future__ import annotations

import numpy as np
import pytest

from ipubench.errors import InputError
from ipubench.workloads.conformer.speech.cmvn import load_cmvn
from ipubench.workloads.conformer.speech.dictionary import Dictionary

JSON = '{"mean_stat": [10, -20], "var_stat": [50, 40], "frame_num": 10}'
KALDI = " [\n  10 -20 10 \n  5e+01 40 0 ]\n"


def dictionary(corpus, text, size):
    corpus.dictionary.write_bytes(text.encode())
    return Dictionary(corpus.config({"decoder.vocab_size": size}))


def cmvn(corpus, text, settings=()):
    path = corpus.folder / "cmvn"
    path.write_bytes(text.encode())
    return load_cmvn(corpus.config({"normalizer.cmvn": str(path), "encoder.input_size": 2, **dict(settings)}))


@pytest.mark.parametrize(
    "text",
    [
        "<blank> 0\n<unk> 1\n▁ 2\n广 3\n\u3000 4\n<sos/eos> 5",
        "\ufeff<blank> 0\r\n\r\n<unk>\t1\r\n ▁  2 \r\n\u3000 4\r\n广 3\r\n<sos/eos> 5\r\n\r\n",
    ],
)
def test_labels_are_by_character_with_wenets_space(corpus, text):
    assert dictionary(corpus, text, 6).labels(" 广 x\u3000广\n") == [3, 2, 1, 4, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<blank> 0\n<unk> 1\na 2\nb 3\n", "has 4 tokens but decoder.vocab_size is 3"),
        ("\n", "is empty"),
        ("<blank> 0\n\n<unk>\n", "line 3: should be a token and its id"),
        ("<blank> 0\na 1\na 2\n", "line 3: a is listed twice"),
        ("<blank> 0\na 1\nb 2\n", "has no <unk>"),
        ("<blank> 0\n<unk> 1\na 3\n", "a has id 3"),
        ("a 0\n<unk> 1\nb 2\n", "CTC's blank"),
    ],
)
def test_a_faulty_dictionary_is_explained(corpus, text, message):
    with pytest.raises(InputError, match=message):
        dictionary(corpus, text, 3)


@pytest.mark.parametrize(("path", "message"), [(None, "is not set"), ("nowhere.txt", "is nowhere.txt")])
def test_a_missing_dictionary_names_its_key(corpus, path, message):
    with pytest.raises(InputError, match=f"vocab.vocab_path {message}"):
        Dictionary(corpus.config({"vocab.vocab_path": path}))


@pytest.mark.parametrize("text", [JSON, KALDI, f"\ufeff\r\n{JSON}", "\ufeff" + KALDI.replace("\n", "\r\n")])
def test_both_forms_give_mean_and_floored_inverse_deviation(corpus, text):
    np.testing.assert_allclose(cmvn(corpus, text), [[1, -2], [0.5, 1e10]], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a matrix"),
        ("\0BDM \4", "binary=false"),
        (KALDI[:-6], "not a matrix"),
        (JSON[:-9], "not valid"),
        (JSON.replace("frame_num", "frames"), "lacks 'frame_num'"),
        (JSON.replace(": 10}", ": 0}"), "above 0"),
        (JSON.replace("50", "NaN"), "finite"),
        (JSON.replace("50, ", ""), "one length"),
        ("[ 1 2 3 9\n 4 5 6 0 ]", "has 3 bins, but train_conf.fbank_conf.num_mel_bins is 2"),
    ],
)
def test_faulty_statistics_are_explained(corpus, text, message):
    with pytest.raises(InputError, match=message):
        cmvn(corpus, text)


@pytest.mark.parametrize("settings", [{"normalizer.cmvn": None}, {"train_dataset.use_generated_data": True}])
def test_statistics_are_not_read_unless_needed(corpus, settings):
    assert cmvn(corpus, "not statistics", settings) is None
