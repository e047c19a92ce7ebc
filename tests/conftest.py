import gc
import os
import tempfile

gc.disable()  # until the imports are done; see `frozen_heap`

# Before anything imports `datasets`: tests reach loopback only, and leave no cache behind.
_cache = tempfile.TemporaryDirectory(prefix="resumable-streams-tests-")
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_CACHE=_cache.name,
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_EC2_METADATA_DISABLED="true",
    # Even with token="anon", gcsfs may otherwise ask a metadata server and Google's gRPC service.
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)

import datasets  # noqa: E402
import pytest  # noqa: E402

from tests.support.hub import Cdn, Hub, point_at  # noqa: E402
from tests.support.server import FileServer  # noqa: E402

# `datasets` sleeps for 5 s after each pass over a mix of Parquet, in case the process is about to exit.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Importing torch and transformers makes a million objects, and each full collection would visit them all."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def server(tmp_path):
    with FileServer(tmp_path) as running:
        yield running


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Cdn(tmp_path / "hub") as cdn, Hub(tmp_path / "hub", cdn) as running:
        point_at(running.address, tmp_path / "home", monkeypatch)
        yield running


@pytest.fixture
def small_reads(monkeypatch):
    """Make every record straddle several reads."""

    def choose(size=7):
        monkeypatch.setattr("resumable_streams.storage.chunks.CHUNK", size)

    return choose


@pytest.fixture(scope="session")
def gpt2():
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache("openai-community/gpt2", "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip("the gpt2 tokenizer is not in the cache; `make test` fetches it")
    return pytest.importorskip("tokenizers").Tokenizer.from_file(path)
