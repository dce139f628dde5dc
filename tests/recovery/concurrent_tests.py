"""Runs scenarios that wait for real timeouts concurrently, so that together they take only as long as the longest."""

from concurrent.futures import ThreadPoolExecutor

import pytest


def create_concurrent_tests(*scenarios):
    """Return a fixture and a test with one case for each of `scenarios`, each called with a temporary directory."""

    @pytest.fixture(scope="module", name="outcomes")
    def outcomes(tmp_path_factory):
        with ThreadPoolExecutor(len(scenarios)) as threads:
            yield {scenario: threads.submit(scenario, tmp_path_factory.mktemp("scenario")) for scenario in scenarios}

    @pytest.mark.timeout(300)
    @pytest.mark.parametrize("scenario", scenarios)
    def test(outcomes, scenario):
        outcomes[scenario].result()

    return outcomes, test
