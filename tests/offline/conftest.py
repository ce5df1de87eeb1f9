import pytest
import torch

from ckv_offline.data.synthetic import write_synthetic_log
from ckv_offline.files.event_file import read_histories
from ckv_offline.pipeline import compress
from ckv_offline.tasks.next_item.training import train as train_full
from offline_logs import CPU, TINY


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def log_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("offline") / "synthetic.csv"
    write_synthetic_log(path, users=800)
    return path


@pytest.fixture(scope="session")
def log(log_file):
    return read_histories(log_file)


@pytest.fixture(scope="session")
def full(log):
    return train_full(log, TINY, CPU)


@pytest.fixture(scope="session")
def collective(full, log):
    return compress(full, log, TINY, CPU)
