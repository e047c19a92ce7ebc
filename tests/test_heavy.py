"""The recipes, DeepSpeed and installed copies. `make test-heavy` runs these."""

import json
import os
import re
import socket
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from tests.support.data import text_rows, write_shards

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def torchrun(ranks, *arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return run(sys.executable, *launcher, *arguments, GLOO_SOCKET_IFNAME="lo", **environment)


RECIPES = [f"examples/{name}" for name in ("ddp_loop", "with_trainer", "with_accelerate", "with_lightning")]


@pytest.mark.parametrize("example", RECIPES)
def test_a_recipe_resumes_on_another_rank_count_and_shards_once(tmp_path, example):
    sys.path.insert(0, str(ROOT / "examples"))
    from common import make_stream

    write_shards(tmp_path, "jsonl", [40, 40], rows=text_rows)
    files, log = str(tmp_path / "*.jsonl"), tmp_path / "rows"
    for ranks, steps in ((2, 4), (3, 8)):
        torchrun(
            ranks,
            ROOT / f"{example}.py",
            files,
            tmp_path / "out",
            "--steps",
            steps,
            "--save-every",
            4,
            ROW_LOG=str(log),
            PYTHONPATH=str(ROOT),
        )
    expected = [
        str(bytes(row["input_ids"].tolist())) for row, _ in zip(make_stream(files), range(8 * 12), strict=False)
    ]
    found = log.read_text().splitlines()
    assert [sorted(found[at : at + 12]) for at in range(0, len(found), 12)] == [
        sorted(expected[at : at + 12]) for at in range(0, 96, 12)
    ]


def test_the_pretraining_recipe_from_a_preview_to_an_audit_on_real_text(tmp_path):
    from tests.support.models import byte_tokenizer

    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    run(sys.executable, ROOT / "examples/pretrain_data.py", tmp_path / "data")
    options = [tmp_path / "data", tmp_path / "out", "--steps=10", "--save-every=2", f"--tokenizer={tmp_path}/tokenizer"]

    def phase(name, *more):
        return run(sys.executable, ROOT / "examples/pretrain.py", *options, f"--phase={name}", *more)

    def inspected():
        return json.loads(run("resumable-streams", "inspect", "--json", tmp_path / "out/checkpoint-6"))

    assert "A run of 30,720 tokens" in phase("preview") and (tmp_path / "out/preview.html").exists()
    assert "loss/code" in phase("main") and inspected()["weights"]["web"] not in (None, 0.7)
    count = int(re.search(r"without these (\d+) documents: --phase main --step 4", phase("exclude", "--step=5"))[1])
    phase("main", "--step=4")
    state, audit = inspected(), phase("audit")
    assert state["excluded"] == pytest.approx(count, abs=3)
    seen = sum(int(each) for each in re.findall(r"(\d+) documents seen", audit))
    assert seen == pytest.approx(sum(each["rows"] for each in state["mix"].values()) + count, abs=6)


def test_the_pretraining_recipe(tmp_path):
    from tests.support.chats import answer, question
    from tests.support.models import byte_tokenizer

    def rows(count, start):  # each fits a row, so none is partly used at a change
        texts = [f"<{row}>" + "x" * (row * 7919 % (60 + start // 800)) for row in range(start, start + count)]
        return [{"text": text} if start < 30_000 else {"messages": [question("?"), answer(text)]} for text in texts]

    sizes = {"web": 9000, "code": 4000, "math": 40, "chat": 4000}  # only math ends within a packing window
    for number, (name, size) in enumerate(sizes.items()):
        write_shards(tmp_path / "data" / name, "jsonl", [size // 2] * 2, 10_000 * number, rows=rows)
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    options = [tmp_path / "data", tmp_path / "out", "--steps=20", "--save-every=2", f"--tokenizer={tmp_path}/tokenizer"]

    def phase(name, ranks, **environment):
        scripts = [ROOT / "tests/support/watched.py", ROOT / "examples/pretrain.py"]
        torchrun(ranks, *scripts, *options, f"--phase={name}", ROW_LOG=str(tmp_path / "rows"), **environment)

    def trained(most=None):
        logs = sorted(tmp_path.glob("rows-*"))
        found = [json.loads(line) for log in logs for line in log.read_text().splitlines()[:most]]
        for log in logs:
            log.unlink()
        return found

    with pytest.raises(AssertionError, match="SIGKILL"):
        phase("main", 1, KILL_AT=str(5 * 12 + 3))  # in step 6
    found = trained(4 * 24)  # up to the checkpoint
    for name, ranks, shape in (("main", 2, (8 * 24, 128)), ("anneal", 2, (4 * 24, 128)), ("long", 3, (4 * 12, 256))):
        phase(name, ranks)
        found += (more := trained())
        assert (len(more), len(more[0])) == shape
    text = "".join(tokenizer.batch_decode(found))
    counts = Counter(map(int, re.findall(r"<(\d+)>", text)))
    assert {count for row, count in counts.items() if row // 10_000 != 2} == {1}
    assert max(count for row, count in counts.items() if row // 10_000 == 2) <= 4

    history = json.loads((tmp_path / "out/checkpoint-20/trainer_state.json").read_text())["log_history"]
    logs = {entry["step"]: entry for entry in history if "loss" in entry}
    assert len([entry for entry in history if "eval_loss" in entry]) == 10
    tokens = {name: logs[12][f"data_tokens/{name}"] for name in ("web", "code", "math")}
    assert tokens["web"] / sum(tokens.values()) == pytest.approx(0.7, abs=0.05) and logs[20]["data_tokens/chat"] > 0
    state = json.loads(run("resumable-streams", "inspect", "--json", tmp_path / "out/checkpoint-20"))
    for number, name in enumerate(sizes):
        assert state["mix"][name]["rows"] == sum(count for row, count in counts.items() if row // 10_000 == number)


@pytest.mark.parametrize("written", ["auto", "by hand"])
def test_deepspeed(tmp_path, written):
    from tests.support.training import KILL, finished, rows_by_step, shuffled, train

    dataset = shuffled(write_shards(tmp_path / "data", "jsonl", [90, 60]))
    sizes = dict(
        zip(
            ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
            (12, 2, 3),
            strict=True,
        )
    )
    config = {**(dict.fromkeys(sizes, "auto") if written == "auto" else sizes), "zero_optimization": {"stage": 1}}
    config |= {"zero_allow_untested_optimizer": True, "gradient_clipping": "auto"}

    def deepspeed(folder, ranks=2, universal=False, **options):
        (path := tmp_path / "deepspeed.json").write_text(
            json.dumps(config | {"checkpoint": {"load_universal": universal}})
        )
        return train(
            tmp_path / folder, dataset, ranks=ranks, deepspeed=str(path), gradient_accumulation_steps=3, **options
        )

    expected, whole = finished(deepspeed("unbroken"))
    deepspeed("run", stop=(KILL, "after", 5))
    steps, resumed = finished(deepspeed("run", resume=True))
    assert steps == {step: expected[step] for step in range(5, 9)} and resumed["weights"] == whole["weights"]

    saved = tmp_path / "unbroken" / "checkpoint-4"
    convert = ["-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    run(
        sys.executable,
        *convert,
        "--input_folder",
        saved / "global_step4",
        "--output_folder",
        saved / "global_step4_universal",
        DS_ACCELERATOR="cpu",
    )
    steps, _ = finished(deepspeed("wider", ranks=3, universal=True, resume=str(saved)))
    assert rows_by_step(steps) == {step: rows for step, rows in rows_by_step(expected).items() if step > 4}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_first_example(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", target)
    # The dependencies come from this environment. Its editable copy of the package does not: .pth files do not nest.
    next((tmp_path / "venv").glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(
        sysconfig.get_path("purelib")
    )
    write_shards(tmp_path / "data", "jsonl", [500, 500])
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(example + "print(rs.__file__)")
    assert str(tmp_path / "venv") in run(python, "example.py", cwd=tmp_path)
    assert "inspect" in run(tmp_path / "venv" / "bin" / "resumable-streams", "--help")
    assert list((tmp_path / "venv").glob("lib/*/site-packages/resumable_streams/py.typed"))


def test_the_demo(tmp_path):
    write_shards(tmp_path, "parquet", [700, 900])
    for arguments in (["--megabytes", 5], ["--dataset", tmp_path]):
        assert "0 lost, 0 repeated, in the same order: True" in run(
            sys.executable, ROOT / "examples" / "demo.py", *arguments
        )
