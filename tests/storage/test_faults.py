"""Which errors are waited out, and what becomes of the others."""

import errno
import ssl
import traceback
import zipfile

import datasets
import pytest

import resumable_streams as rs
from resumable_streams.storage.backends.local import Local
from resumable_streams.storage.faults import fault_of, fault_of_status
from resumable_streams.storage.file import File
from resumable_streams.storage.settings import Shard, Store
from tests.support.data import ids, load, write_shards

QUICK = rs.Retry(patience=5, first_delay=0.001)


@pytest.fixture
def fail_reads(monkeypatch):
    """Make the next local reads raise these errors. Gives the list of those that are left."""

    def arrange(*errors):
        left, request = list(errors), Local.request

        def failing(*arguments):
            if left:
                raise left.pop(0)
            request(*arguments)

        monkeypatch.setattr(Local, "request", failing)
        return left

    return arrange


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "tar.gz"])
@pytest.mark.parametrize("error", [AttributeError, KeyError, ValueError, OSError, AssertionError])
def test_a_programming_error_is_raised_at_once_with_its_cause_and_is_never_skipped(tmp_path, fail_reads, kind, error):
    stream = rs.resumable(load(write_shards(tmp_path, kind, [5])), retry=QUICK, on_bad_row="skip")
    stream.explain()
    fail_reads(bug := error("a slip"))
    with pytest.raises(
        rs.StorageError, match=rf"part-000.{kind} cannot be read \({error.__name__}: .?a slip"
    ) as raised:
        list(stream)
    assert raised.value.__cause__ is bug


def test_running_out_of_memory_is_not_retried(tmp_path, fail_reads):
    (path,) = write_shards(tmp_path, "txt", [5])
    fail_reads(MemoryError())
    with pytest.raises(MemoryError):
        File(Shard("a", 10, path), Store(retry=QUICK)).read(0, 10)


def test_faults_of_a_network_filesystem_are_retried(tmp_path, fail_reads):
    stream = rs.resumable(load(write_shards(tmp_path, "txt", [5])), retry=QUICK)
    errors = [OSError(number, "") for number in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET)]
    left = fail_reads(*errors, ssl.SSLEOFError())
    assert ids(stream) == list(range(5)) and not left


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (PermissionError(errno.EACCES, "Permission denied"), "Check the file's permissions"),
        (OSError(errno.EMFILE, "Too many open files"), "Too many open files"),
        (ConnectionError("[SSL: CERTIFICATE_VERIFY_FAILED] self-signed"), "certificate is not trusted"),
    ],
)
def test_what_waiting_cannot_mend_is_named(tmp_path, fail_reads, error, message):
    stream = rs.resumable(load(write_shards(tmp_path, "txt", [5])), retry=QUICK)
    fail_reads(error)
    with pytest.raises(rs.StorageError, match=message):
        list(stream)


@pytest.mark.parametrize("text", ["https://a/b?Signature=@", "https://user:@@a/b", "Illegal header b'Bearer @'"])
def test_a_cause_that_holds_a_credential_is_shown_without_it(tmp_path, fail_reads, text):
    stream = rs.resumable(load(write_shards(tmp_path, "txt", [5])))
    fail_reads(ValueError(text.replace("@", "hunter2", 1)))
    with pytest.raises(rs.StorageError, match=r"(?s)ValueError.*in failing") as raised:
        list(stream)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (429, {"ratelimit": '"resolvers";r=0;t=213'}, 213),
        (429, {"ratelimit": '"api";r=900;t=280, "resolvers"; r=0; t=41', "retry-after": "3"}, 41),
        (429, {"retry-after": "soon"}, 0),
        (503, {"ratelimit": '"resolvers";r=0;t=213', "retry-after": "2.5"}, 2.5),
        (503, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for(status, headers, wait):
    assert fault_of_status(status, headers).wait == wait


@pytest.mark.parametrize(
    ("cause", "kind"), [("the metadata server is away", "passing"), ("invalid_grant", "forbidden")]
)
def test_a_failed_refresh_of_googles_token_is_waited_out(cause, kind):
    gcsfs = pytest.importorskip("gcsfs.credentials")

    class Expired:
        token, valid, expired, expiry = None, False, True, None

        def refresh(self, request):
            raise gcsfs.gauth.exceptions.RefreshError(cause)

    credentials = gcsfs.GoogleCredentials("project", "read_only", "anon")
    credentials.credentials = Expired()
    with pytest.raises(Exception, match="401") as raised:
        credentials.maybe_refresh()
    assert fault_of(raised.value).kind == kind


@pytest.mark.filterwarnings("ignore:Exact, but not immediate")
@pytest.mark.parametrize("fault", ["expired", "damaged"])
def test_an_error_of_a_replayed_source_has_no_signature(tmp_path, server, fault):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", '{"id": 0}\n' * 10)
        archive.writestr("b.jsonl", "{[}")
    url = f"{server.address}/a.zip?X-Amz-Signature={'secret'.upper()}"
    stream = rs.resumable(datasets.load_dataset("json", data_files=url, split="train", streaming=True))
    server.forced_status = 403 if fault == "expired" else None
    with pytest.raises(rs.StorageError if fault == "expired" else rs.BadDataError, match=r"a\.zip") as raised:
        list(stream)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
