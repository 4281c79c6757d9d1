"""The lines that `tune` writes, and that real git applies its patch to files as people save them."""

import ast
import os
import subprocess
import textwrap
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipubench.jobs.script.tuning.patch import Patcher
from ipubench.jobs.script.tuning.source import NoPlace, Source
from ipubench.jobs.script.tuning.surveyed import proposals
from ipubench.probe.facts import LoaderFacts, ModelFacts, ScriptFacts, Site
from ipubench.probe.profiling.findings import Speedup, Survey
from ipubench.probe.speedups.loading import workers
from ipubench.probe.speedups.proposal import Argument, Change, NewFile, Statement, Surveyed

WORKERS = Argument(Site("", 0, "DataLoader"), "num_workers", "2", 5)
PERSISTENT = Argument(Site("", 0, "DataLoader"), "persistent_workers", "True", only_with="num_workers")
FLAG = 'parser.add_argument("-j", "--workers", default={})\n'


def with_arguments(text, *edits, command=()):
    source = Source(text.encode(), command)
    for edit in edits:
        source.set_argument(edit)
    return source.edited().decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("DataLoader(rows, 8)", "DataLoader(rows, 8, num_workers=2)"),
        ("data.DataLoader(rows, num_workers = 0)  # one", "data.DataLoader(rows, num_workers = 2)  # one"),
        ("DataLoader(rows, 8, True, None, None, 0)", "DataLoader(rows, 8, True, None, None, 2)"),
        ("DataLoader(rows, **options)", 'DataLoader(rows, **{**options, "num_workers": 2})'),
        ("DataLoader(\n    rows,  # all\n)", "DataLoader(\n    rows,  # all\n    num_workers=2,\n)"),
        ("DataLoader(\n    rows, 8\n)", "DataLoader(\n    rows, 8, num_workers=2\n)"),
        ("DataLoader(rows,\n           8)", "DataLoader(rows,\n           8,\n           num_workers=2)"),
    ],
)
def test_an_argument_is_written_in_the_style_of_its_call(before, after):
    assert with_arguments(before, WORKERS) == after


def test_a_flag_keeps_its_effect():
    text = FLAG + "DataLoader(rows, num_workers=args.workers{})"
    assert with_arguments(text.format(0, ""), WORKERS, PERSISTENT) == text.format(
        2, ", persistent_workers=args.workers > 0"
    )


@pytest.mark.parametrize(
    ("text", "command"),
    [
        *(
            (FLAG.format(0) + "DataLoader(rows, num_workers=args.workers)", [w])
            for w in ("--workers=0", "-j0", "--work")
        ),
        ("DataLoader(rows, num_workers=config.workers)", []),
        ("DataLoader(rows), DataLoader(others)", []),
        ("DataLoader(rows", []),
    ],
)
def test_a_value_from_elsewhere_has_no_place(text, command):
    with pytest.raises(NoPlace):
        with_arguments(text, WORKERS, command=command)


@given(
    st.lists(st.sampled_from(["", " ", "\n  ", "  # note\n    "]), min_size=4, max_size=4),
    st.lists(st.sampled_from(["rows", "f(1, 2)", "*more"]), min_size=1, max_size=2),
    st.sampled_from(["", "shuffle=True", "num_workers=0", "**options"]),
    st.booleans(),
)
def test_any_layout_gets_the_arguments_and_keeps_its_comments(gaps, positional, keyword, has_last_comma):
    arguments = ",".join(gap + word for gap, word in zip(gaps, filter(None, [*positional, keyword])))
    text = f"DataLoader({arguments}{',' * has_last_comma}{gaps[-1]})\n"
    names = {
        "DataLoader": lambda *args, **kwargs: (args, kwargs),
        "f": max,
        "rows": 1,
        "more": [3],
        "options": {},
    }
    edited = with_arguments(text, WORKERS, PERSISTENT)
    args, kwargs = eval(text, names)
    assert eval(edited, names) == (args, {**kwargs, "num_workers": 2, "persistent_workers": True})
    assert edited.count("# note") == text.count("# note")


SCRIPT = '''\
"""Trains."""
import json
import os

import torch
from torch.utils.data import DataLoader

torch.autograd.set_detect_anomaly(True)


def main():
    loader = DataLoader(rows)
    net = Net().cuda()
    optimizer = torch.optim.Adam(net.parameters())

    # Train.
    for epoch in range(9):
        for x, y in loader:
            output = net(x)
            loss = criterion(output, y)
            loss.backward()


main()
'''
TUNED = '''\
"""Trains."""
import gc
import json
import os

import torch
from torch.utils.data import DataLoader
import channels_last

channels_last.enable()
torch.set_float32_matmul_precision("high")

torch.autograd.set_detect_anomaly(False)


def main():
    loader = DataLoader(rows, num_workers=2, persistent_workers=True, pin_memory=True)
    net = Net().cuda()
    net.compile()
    optimizer = torch.optim.Adam(net.parameters(), fused=True)

    gc.freeze()
    torch.backends.cudnn.benchmark = True
    # Train.
    for epoch in range(9):
        for x, y in loader:
            with torch.autocast("cuda", dtype=torch.bfloat16):
                output = net(x)
                loss = criterion(output, y)
            loss.backward()


main()
'''


def on_a_gpu(file):
    facts = ScriptFacts(
        device="cuda",
        torch_version=(2, 13),
        ranks=1,
        stack=[Site(file, 24), Site(file, 21)],
        import_folder=os.path.dirname(file),
        framework=None,
        model=ModelFacts(Site(file, 13, "net"), Site(file, 19), True, False, 2**20, True, False),
        loader=LoaderFacts(Site(file, 12, "DataLoader"), "torch", 0, 0, False, False, False),
        unfused_optimizer=Site(file, 14, "Adam"),
        anomaly_detection=Site(file, 8),
        flags={"cudnn.benchmark": False, "tf32": False},
        modules=[],
    )
    survey = Survey(
        speedups=[Speedup(name, "here", "") for name in ("anomaly_detection", "freeze_gc")], threads=8
    )
    shares = {"loader_wait": 0.3, "backward": 0.5, "optimizer": 0.1, "other": 0.1, "garbage_collection": 0.1}
    return Surveyed(facts, survey, shares, 0.1, cores=8, has_short_epochs=True)


def test_a_gpu_s_speedups_are_ordered_and_written_as_a_person_would(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    found = proposals(on_a_gpu(str(tmp_path / "train.py")))
    names = [proposal.changes[0].name for proposal in found]
    assert names[0] == "anomaly_detection" and names[-3:] == ["torch_compile", "tf32", "bfloat16"]
    changes = [change for proposal in found for change in proposal.changes]
    files = Patcher(tmp_path, []).files(changes)
    assert files.pop(tmp_path / "train.py") == TUNED.encode() and [*files] == [tmp_path / "channels_last.py"]


def test_persistence_goes_with_the_last_worker(tmp_path):
    line = "loader = DataLoader(rows, num_workers={}, persistent_workers={})\n"
    (tmp_path / "train.py").write_text(line.format(1, True))
    job = on_a_gpu(str(tmp_path / "train.py"))
    loader = LoaderFacts(Site(str(tmp_path / "train.py"), 1, "DataLoader"), "torch", 1, 2, True, False, False)
    (proposal,) = workers.propose(
        replace(job, facts=replace(job.facts, device="cpu", loader=loader), cores=1)
    )
    assert Patcher(tmp_path, []).files(proposal.changes) == {
        tmp_path / "train.py": line.format(0, False).encode()
    }


def test_what_is_already_on_or_cannot_help_is_not_tried():
    job = on_a_gpu("train.py")
    facts = replace(
        job.facts,
        flags={"cudnn.benchmark": True, "tf32": True},
        unfused_optimizer=None,
        model=replace(job.facts.model, is_channels_last=True),
    )
    survey = Survey(in_use=["mixed precision", "torch.compile"])
    assert (
        proposals(replace(job, facts=facts, survey=survey, shares={"backward": 0.99, "loader_wait": 0.01}))
        == []
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
        lambda text: text.rstrip().replace("    ", "\t").encode(),
        lambda text: text.replace("# caf", "\f\n# caf").encode(),
    ],
    ids=["plain", "CRLF", "byte-order mark", "Latin-1", "tabs and no last newline", "form feed"],
)
@pytest.mark.parametrize("is_in_repository", [False, True])
def test_git_applies_the_patch(tmp_path, saved, is_in_repository):
    folder = tmp_path / "my project"
    script = folder / "the modèle/train.py"
    script.parent.mkdir(parents=True)
    original = saved(
        textwrap.dedent("""\
            import torch
            # café
            if True:
                loader = DataLoader(rows)
        """)
    )
    script.write_bytes(original)
    if is_in_repository:
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    edits = [
        WORKERS._replace(call=Site(str(script), 0, "DataLoader")),
        Statement([Site(str(script), 1)], "imports", "helper.enable()", "helper"),
        NewFile(str(folder / "helper.py"), "def enable(): ...\n"),
    ]
    patcher = Patcher(folder, [])
    files = patcher.files([Change("all", True, "", edits)])
    assert script.read_bytes() == original and not (folder / "helper.py").exists()
    subprocess.run(["git", "apply", "-"], input=patcher.patch(files), cwd=folder, check=True)
    assert {path: path.read_bytes() for path in (script, folder / "helper.py")} == files
    assert "num_workers" in ast.dump(ast.parse(files[script]))
    assert set(original.splitlines(True)[:-1]) <= set(files[script].splitlines(True))
    assert Patcher(folder, []).obstacle([Change("again", True, "", edits[2:])]), "helper.py is the user's now"
    assert "outside the working folder" in Patcher(tmp_path / "other", []).obstacle(
        [Change("all", True, "", edits)]
    )
