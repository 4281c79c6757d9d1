"""Real speech: a WeNet corpus as an endless stream of padded filterbanks and labels."""

from ipubench.data.speech.cmvn import load_cmvn
from ipubench.data.speech.dataset import SpeechDataset
from ipubench.data.speech.notes import Tally

__all__ = ["SpeechDataset", "Tally", "load_cmvn"]
