import pytest

from ipubench.errors import InputError
from ipubench.launch.rank import RankInfo, find_rank

POPRUN = {"POPDIST_NUM_TOTAL_REPLICAS": 8, "POPDIST_NUM_LOCAL_REPLICAS": 2, "POPDIST_REPLICA_INDEX_OFFSET": 6}
MPI = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 4}
MPI_LOCAL = {"OMPI_COMM_WORLD_LOCAL_RANK": 1, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}


@pytest.fixture
def rank(monkeypatch):
    def rank(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return find_rank()

    return rank


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MASTER_ADDR": "localhost"}, RankInfo()),
        (
            {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2},
            RankInfo("torchrun", 3, 4, 1, 2),
        ),
        (MPI, RankInfo("mpirun", 3, 4, 3, 4, over_mpi=True)),
        ({**POPRUN, **MPI, **MPI_LOCAL}, RankInfo("poprun", 3, 4, 1, 2, replicas=2, over_mpi=True)),
    ],
)
def test_each_launcher(rank, variables, expected):
    assert rank(variables) == expected


def test_popdist_is_asked_first(rank, sdk, monkeypatch):
    import popdist

    monkeypatch.setattr(popdist, "getInstanceIndex", lambda: 1)
    assert rank(POPRUN).index == 1


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"WORLD_SIZE": 2}, "without RANK"),
        ({"LOCAL_RANK": 1}, "without RANK, WORLD_SIZE"),
        ({"OMPI_COMM_WORLD_RANK": 0}, "without OMPI_COMM_WORLD_SIZE"),
        ({"POPDIST_NUM_TOTAL_REPLICAS": 4}, "without POPDIST_NUM_LOCAL_REPLICAS"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "contradict"),
        ({"RANK": "first", "WORLD_SIZE": 2}, "RANK is 'first'"),
        ({**POPRUN, **MPI, "OMPI_COMM_WORLD_RANK": 0}, "contradict"),
        ({**MPI, "RANK": 0, "WORLD_SIZE": 1}, "contradict"),
        ({**POPRUN, "POPDIST_NUM_LOCAL_REPLICAS": 3}, "equal replicas"),
    ],
)
def test_partial_or_contradictory_variables(rank, variables, cause):
    with pytest.raises(InputError, match=cause):
        rank(variables)


def test_a_rank_with_nowhere_to_meet(rank, cli, tiny):
    rank({"RANK": 0, "WORLD_SIZE": 2})
    done = cli("train", "--config", tiny)
    assert done.code == 2 and "MASTER_ADDR" in done.err
