"""torchtitan's own data interface and checkpoint manager, in a loop that runs on CPU as its `Trainer` cannot."""

import re
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.pipelining
from tokenizers import Tokenizer, models, pre_tokenizers

# torchtitan 0.4 is made for torch 2.15. Its data package imports its models, and one of those imports these two names.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(torch.distributed.pipelining).setdefault(name, None)

from torchtitan.components.checkpointer import DATALOADER, CheckpointManager  # noqa: E402
from torchtitan.components.tokenizer import HuggingFaceTokenizer  # noqa: E402

from resumable_streams.torchtitan import ResumableDataLoader  # noqa: E402

CONTEXT, STEP_ROWS, WORDS = 16, 12, 1000
BOS, EOS = WORDS, WORDS + 1


def tokenizer_in(folder):
    """The word "7" is the token 7."""
    vocabulary = {str(number): number for number in range(WORDS)} | {"<s>": BOS, "</s>": EOS}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return HuggingFaceTokenizer.Config().build(tokenizer_path=str(folder))


def build(config, folder, rows=2, dp_rank=0, dp_world_size=1):
    """As `Trainer` and `Validator` do."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return config.build(
        dp_world_size=dp_world_size,
        dp_rank=dp_rank,
        tokenizer=tokenizer_in(Path(folder, f"tokenizer-{rank}")),
        max_context_length=CONTEXT,
        num_tokens_per_microbatch=rows * CONTEXT,
    )


class Steps:
    completed = 0

    def state_dict(self):
        return {"step": self.completed}

    def load_state_dict(self, state):
        self.completed = state["step"]


def train(
    folder, record, *, steps, rows=2, tensor_parallel=1, validates=False, async_mode="disabled", exclude=(), **options
):
    """Resumes, trains and saves every second step, in the order of `Trainer.train`. Gives this rank's rows."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    dp_rank, dp_world_size = rank // tensor_parallel, ranks // tensor_parallel
    config = ResumableDataLoader.Config(timeout=120, **options)
    loader = build(config, folder, rows, dp_rank, dp_world_size)
    model, done, seen = torch.nn.Linear(1, 1), Steps(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    saving = CheckpointManager.Config(
        interval=2, keep_latest_k=0, async_mode=async_mode, exclude_from_loading=list(exclude)
    )
    checkpointer = saving.build(
        model_parts=[model],
        optimizers=optimizer,
        lr_schedulers=torch.optim.lr_scheduler.ConstantLR(optimizer),
        ema=None,
        extra_states={"train_state": done, DATALOADER: loader},
        sd_adapter=None,
        base_folder=str(folder),
    )
    try:
        checkpointer.load()
        microbatches = iter(loader)
        while done.completed < steps:
            step = [next(microbatches, None) for _ in range(STEP_ROWS // (rows * dp_world_size))]
            if step[-1] is None:
                break
            checkpointer.maybe_wait_for_saving()  # so that a kill finds it finished; the data has moved on meanwhile
            done.completed += 1
            for microbatch in step:
                seen += (tokens := microbatch.input.view(rows, CONTEXT).tolist())
                record(done.completed, tokens if rank % tensor_parallel == 0 else [])
            checkpointer.save(done.completed)
            if validates:  # `Validator` builds a loader each time, and leaves it before its end
                with closing(build(config, folder, rows, dp_rank, dp_world_size)) as validation:
                    seen += [microbatch.input.tolist() for microbatch in islice(validation, 3)]
        checkpointer.maybe_wait_for_saving()
    finally:
        loader.close()
        checkpointer.close()
    return seen


def samples_of(page):
    """The names that a page's Python samples define."""
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", Path(page).read_text(), re.S):
        exec(compile(sample, str(page), "exec"), names)
    return names
