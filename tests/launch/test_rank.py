import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipubench.errors import InputError
from ipubench.launch import slurm
from ipubench.launch.rank import RankInfo, error_prefix, find_rank

POPRUN = {"POPDIST_NUM_TOTAL_REPLICAS": 8, "POPDIST_NUM_LOCAL_REPLICAS": 2, "POPDIST_REPLICA_INDEX_OFFSET": 6}
MPI = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 4}
MPI_LOCAL = {"OMPI_COMM_WORLD_LOCAL_RANK": 1, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
TORCHRUN = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}
HYDRA = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
BATCH = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 5, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
SRUN = {
    **BATCH,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 5,
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": 4,
    "SLURM_NODEID": 2,
}
ONE_TASK = {**BATCH, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}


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
        (HYDRA, RankInfo("mpiexec", 3, 4, 1, 2)),
        ({"PMI_RANK": 3, "PMI_SIZE": 4}, RankInfo("mpiexec", 3, 4, 3, 4)),
        ({**HYDRA, "MV2_COMM_WORLD_RANK": 3, "MV2_COMM_WORLD_SIZE": 4}, RankInfo("mpiexec", 3, 4, 1, 2)),
        (SRUN, RankInfo("srun", 4, 5, 0, 1)),
        ({**SRUN, "PMIX_RANK": 4, "PMIX_NAMESPACE": "slurm.pmix.7.0"}, RankInfo("srun", 4, 5, 0, 1)),
        ({**SRUN, "PALS_RANKID": 4, "PMI_RANK": 4, "PMI_SIZE": 5}, RankInfo("srun", 4, 5, 0, 1)),
        ({**SRUN, "RANK": 4, "WORLD_SIZE": 5}, RankInfo("srun", 4, 5, 0, 1)),
        ({**SRUN, "RANK": 0, "WORLD_SIZE": 1}, RankInfo("torchrun")),
        ({**SRUN, **TORCHRUN}, RankInfo("torchrun", 3, 4, 1, 2)),
        ({**SRUN, **HYDRA}, RankInfo("mpiexec", 3, 4, 1, 2)),
        ({**SRUN, **MPI, "PMIX_RANK": 3}, RankInfo("mpirun", 3, 4, 3, 4, over_mpi=True)),
        ({**MPI, "OMPI_COMM_WORLD_RANK": 1, **TORCHRUN}, RankInfo("torchrun", 3, 4, 1, 2)),
        ({"PALS_RANKID": 3, "RANK": 3, "WORLD_SIZE": 4}, RankInfo("torchrun", 3, 4, 3, 4)),
        (BATCH, RankInfo()),
        (ONE_TASK, RankInfo()),
        ({**SRUN, "SLURM_STEP_ID": 4294967290}, RankInfo()),
        ({**SRUN, "FLUX_TASK_RANK": 0, "FLUX_JOB_SIZE": 1}, RankInfo()),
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
        ({"PMI_SIZE": 2}, "without PMI_RANK"),
        ({**SRUN, "SLURM_PROCID": 5}, "srun's variables contradict"),
        ({**SRUN, "WORLD_SIZE": 40}, "without RANK"),
        ({**POPRUN, "POPDIST_NUM_LOCAL_REPLICAS": 3}, "equal replicas"),
    ],
)
def test_partial_or_contradictory_variables(rank, variables, cause):
    with pytest.raises(InputError, match=cause):
        rank(variables)


@pytest.mark.parametrize("around", [{}, BATCH, ONE_TASK])
@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({"PMIX_RANK": 0, "PMIX_NAMESPACE": "prterun-host-1@1"}, "PMIx"),
        ({"PALS_RANKID": 0, "PMI_RANK": 0, "PMI_SIZE": 2}, "PALS"),
        ({"JSM_NAMESPACE_RANK": 0, "JSM_NAMESPACE_SIZE": 2, "PMIX_RANK": 0}, "jsrun"),
        ({"FLUX_TASK_RANK": 0, "FLUX_JOB_SIZE": 2, "PMI_RANK": 0, "PMI_SIZE": 2}, "Flux"),
        ({"MV2_COMM_WORLD_RANK": 1, "MV2_COMM_WORLD_SIZE": 2}, "MVAPICH"),
        ({"ALPS_APP_PE": 1}, "aprun"),
        ({"PMI_ID": 0, "PMI_PORT": "host:1", "MPI_LOCALNRANKS": 2}, "PMI_PORT"),
    ],
)
def test_an_unsupported_launcher_is_refused_on_every_rank(rank, around, variables, launcher):
    with pytest.raises(InputError, match=f"{launcher}.*cannot join into one job"):
        rank({**around, **variables})


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, "without MASTER_ADDR"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2, "PMI_FD": 99999}, "PMI_FD names no open socket"),
        (SRUN, "set MASTER_ADDR"),
        ({**SRUN, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 70000}, "MASTER_PORT is 70000"),
    ],
)
def test_a_rank_that_cannot_find_the_others(rank, cli, tiny, variables, cause):
    rank(variables)
    done = cli("train", "--config", tiny)
    assert done.code == 2 and cause in done.err


@pytest.mark.parametrize(
    ("variables", "prefix"), [(SRUN, "[instance 4] "), (HYDRA, "[instance 3] "), (BATCH, "")]
)
def test_an_error_names_its_instance(rank, variables, prefix):
    rank(variables)
    assert error_prefix() == prefix


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("login,gpu[1-4]", "login"),
        ("gpu[007-012,020],spare", "gpu007"),
        ("rack[1-2]-gpu[03,07-09]-ib", "rack1-gpu03-ib"),
    ],
)
def test_the_first_node_of_a_list(nodes, first):
    assert slurm.first_node(nodes) == first


@given(st.lists(st.tuples(st.integers(1, 128), st.integers(1, 12)), min_size=1, max_size=4))
def test_each_node_finds_its_count_of_tasks(runs):
    layout = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in runs)
    expected = [tasks for tasks, nodes in runs for _ in range(nodes)]
    for node, tasks in enumerate(expected):
        assert slurm.tasks_on_node({"SLURM_STEP_TASKS_PER_NODE": layout, "SLURM_NODEID": str(node)}) == tasks


def test_steps_that_start_together_get_different_ports(monkeypatch):
    ports = set()
    for job in range(123_456, 123_496):
        for step in range(40):
            monkeypatch.setenv("SLURM_JOB_ID", str(job))
            monkeypatch.setenv("SLURM_STEP_ID", str(step))
            ports.add(slurm.step_port())
    assert len(ports) == 40 * 40
