import logging

import distributed
import pytest

LIMIT = 2**30
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def workers():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            memory_limit=LIMIT,
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            **LOOPBACK,
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client
