import importlib.util

import pytest


@pytest.fixture(scope="session")
def installed_poptorch():
    """Imported before any test captures output, because PopTorch needs the real standard error to import."""
    return importlib.import_module("poptorch") if importlib.util.find_spec("poptorch") else None


@pytest.fixture
def poptorch(installed_poptorch, request):
    return installed_poptorch or request.getfixturevalue("sdk")


@pytest.fixture
def options(poptorch):
    """Makes options for the IPU Model, PopTorch's simulator."""

    def make(accumulation=1, iterations=1, replicas=1):
        made = poptorch.Options().useIpuModel(True).deviceIterations(iterations).replicationFactor(replicas)
        made.Training.gradientAccumulation(accumulation)
        return made

    return make
