import pytest

from tests.support import ROOT, workload


@pytest.mark.parametrize(
    "parts",
    [("Numbers", "Linear"), ("Named", "Linear"), ("Stream", "Linear"), (None, "MeanOfFeatures")],
)
@pytest.mark.parametrize("backend", ["cpu", "ipu"])
def test_own_datasets_and_models(cli, tiny, sdk, parts, backend):
    result = cli("train", "--config", tiny, *workload(*parts), "--benchmark.backend", backend).json
    assert result["samples"] == 10 and result["parameters"] in (4, 17)


def test_an_own_dataset_feeds_the_conformer(cli, tiny):
    own = cli("train", "--config", tiny, "--workload.dataset=ipubench:GenerateDataset").json
    assert own["data"] == "workload" and own["losses"] == cli("train", "--config", tiny).json["losses"]


def test_plan_asks_the_dataset_for_its_length(cli, tiny):
    assert cli("plan", "--config", tiny, *workload("Numbers")).json["dataset_length"] == 100
    assert cli("plan", "--workload.model=absent:make").code == 2
    assert "set benchmark.steps" in cli("plan", *workload("Stream")).err


@pytest.mark.parametrize(
    ("flags", "code", "parts"),
    [
        (["--workload.model=model.py"], 2, ["module:callable"]),
        (["--workload.model=absent:make"], 2, ["no module absent"]),
        (workload("Numbres"), 2, ["user_code.py has no callable Numbres", "Numbers"]),
        (workload("fails"), 2, ["no such corpus", "user_code.py, line", "in fails"]),
        (workload("Numbers", "frozen"), 2, ["no parameter to train"]),
        (workload("Numbers", "Exits"), 5, ["SystemExit: enough", "in forward"]),
        (workload("Numbers"), 2, ["tests.user_code:Numbers do not fit", "the Conformer"]),
        (workload(None, "Linear"), 2, ["forward(values, index) of tests.user_code:Linear"]),
        (workload("nothing"), 2, ["returned a NoneType"]),
        (workload(None, "nothing"), 2, ["not a torch.nn.Module"]),
        (workload("Numbers", "NoScalar"), 2, ["shape (2, 1), not a scalar loss", "user_code.py, line"]),
        (workload("Numbers", "Raises"), 5, ["KeyError: 'scale'", "user_code.py, line", "in forward"]),
        ([*workload("Numbers", "Linear"), "--train_iterator.batch_size=101"], 2, ["has 100 samples"]),
        ([*workload("Stream", "Linear"), "--train_iterator.batch_size=101"], 2, ["ran out"]),
        *(
            (
                [*workload("Broken", "Linear"), *loader],
                5,
                ["KeyError", "label", "user_code.py, line", "in __getitem__"],
            )
            for loader in (
                [],
                ["--train_iterator.num_workers=1"],
                ["--train_iterator.num_workers=1", "--benchmark.loader=torch"],
            )
        ),
    ],
)
def test_a_fault_points_at_the_users_code(cli, tiny, flags, code, parts):
    done = cli("train", "--config", tiny, *flags)
    assert done.code == code and all(part in done.err for part in parts), done.err
    assert len(done.err.splitlines()) <= 2


def test_a_module_in_the_working_directory_that_does_not_import(cli, tmp_path):
    (tmp_path / "typo.py").write_text("def make(config:\n")
    (tmp_path / "needy.py").write_text("\nimport not_installed\n")
    assert "typo.py, line 1" in cli("plan", "--workload.dataset=typo:make").err
    message = cli("plan", "--workload.dataset=needy:make").err
    assert "not_installed" in message and "needy.py, line 2" in message


def test_the_example_learns(cli):
    done = cli("train", "--config", ROOT / "examples/digits.yaml", "--benchmark.backend=cpu")
    assert done.json["losses"][-1] < done.json["losses"][0] / 2
    assert "Data stays FLOAT16" not in done.out
