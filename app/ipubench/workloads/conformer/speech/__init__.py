"""Real speech: a WeNet corpus as an endless stream of padded filterbanks and labels."""

from ipubench.workloads.conformer.speech.cmvn import load_cmvn
from ipubench.workloads.conformer.speech.dataset import SpeechDataset
from ipubench.workloads.conformer.speech.metadata import Tally

__all__ = ["SpeechDataset", "Tally", "load_cmvn"]
