from __future__ import annotations

import pytest

from tests.workloads.conformer.speech.corpora import Corpus


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)
