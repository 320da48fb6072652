import pytest

from ..models import ESTIMATORS, IN_A_BOX, WITH_GRADIENT, WITH_Q, small_problem


def estimator_fixture(names):
    @pytest.fixture(params=names)
    def fixture(request):
        return ESTIMATORS[request.param]

    return fixture


estimator = estimator_fixture(list(ESTIMATORS))
gradient_estimator = estimator_fixture(WITH_GRADIENT)
q_estimator = estimator_fixture(WITH_Q)
box_estimator = estimator_fixture(IN_A_BOX)


@pytest.fixture
def problem(device):
    return small_problem(device)
