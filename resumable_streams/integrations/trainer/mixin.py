"""The overrides that put the data state into Trainer's checkpoints."""

import json
from collections.abc import Collection, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import datasets
from packaging.version import Version
from torch.utils.data import IterableDataset

from ...core.arguments import optional_number, whole_number
from ...core.node import is_random
from ...core.plan import Plan
from ...errors import ResumableError, StateMismatchError, logger, warn
from ...loader.loader import ResumableLoader
from ...state import checkpoint
from ...state.saves import TRAINER_STATE
from ...state.schema import State
from ...stream import ResumableStream, resumable
from ..resuming import ULYSSES, refuse_separate_models
from . import checkpoints, settings
from .evaluation import StreamEvaluation
from .feed import Feed, SizedFeed
from .global_batch import keep_global_batch
from .losses import SourceLosses
from .trl import TrlStreams

_MOST_STEPS_AGAIN = 10  # the optimizer's own memory comes with the first step, so a batch may fail only in the second


class _Save(NamedTuple):
    folder: Path
    step: int
    calls: int
    """Of `set_weights`."""


def takes_short_steps() -> bool:
    """Whether data without a length ends in a short step. Otherwise its last gradients join the next epoch's first."""
    return Version(version("transformers")) >= Version("5.27.1")


class ResumableTrainerMixin(SourceLosses, StreamEvaluation, TrlStreams):
    """Put it before a Trainer class: `class MyTrainer(ResumableTrainerMixin, SFTTrainer): ...`

    Args:
        lanes: As in `resumable`. Choose at least the most ranks times workers that the run will ever have.
        on_missing_state: For a checkpoint of stock Trainer: "replay" its data in the old order, or "restart" the data.
        change_global_batch: Take the global batch of the present arguments instead of the checkpoint's.
        skip_steps: Optimizer steps whose data is passed over, numbered as in a run that skips none.
        allow: As in `load_state_dict`.
        collate_in: As in `ResumableLoader`.
    """

    def __init__(
        self,
        *args: Any,
        lanes: int | None = None,
        on_missing_state: Literal["error", "replay", "restart"] = "error",
        change_global_batch: bool = False,
        skip_steps: Iterable[int] = (),
        allow: Collection[str] = (),
        collate_in: Literal["main", "workers"] = "main",
        **kwargs: Any,
    ) -> None:
        if not hasattr(super(), "_init_training_state"):  # our override would never run, and epochs would repeat
            raise ResumableError(
                "ResumableTrainerMixin must come before a Trainer of transformers 5.3 or later in the list of bases. "
                'To upgrade: pip install "transformers>=5.3".'
            )
        if on_missing_state not in ("error", "replay", "restart"):
            raise ValueError(f'on_missing_state must be "error", "replay" or "restart", and is {on_missing_state!r}.')
        self._lanes = optional_number("lanes", lanes, least=1)
        self._skip_steps = {whole_number("Each of skip_steps", step) for step in skip_steps}
        self._on_missing_state, self._allow = on_missing_state, allow
        self._change_global_batch, self._collate_in = change_global_batch, collate_in
        self._resume_from: Path | None = None
        self._feed: Feed | None = None
        self._steps_skipped, self._replays = 0, False
        self._is_starting = False
        """Whether it is the training that asks for a loader, and not a callback or the user."""
        self._before_fetch: tuple[int, State] | None = None
        self._last_save: _Save | None = None
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        own = self.args
        if resume_from_checkpoint:
            self._resume_from = checkpoints.choose(resume_from_checkpoint, own.output_dir, not own.save_on_each_node)
        self._feed, self._replays = None, False
        ignore_data_skip, own.ignore_data_skip = own.ignore_data_skip, True  # the generators are still restored
        try:
            output = super().train(self._resume_from and str(self._resume_from), *args, **kwargs)
        except BaseException as error:
            if self._feed is not None:
                self._feed.loader.__exit__(None, error, None)
            raise
        finally:
            own.ignore_data_skip, self._resume_from, self._is_starting = ignore_data_skip, None, False
        if self._feed is not None:
            self._feed.loader.close()
        return output

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if self._feed is not None:
            self._begin_again(self._feed)
        self._feed, self._steps_skipped, self._before_fetch, self._is_starting = None, 0, None, True
        self._loss_sums = self._last_save = None
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    @property
    def resumable_loader(self) -> ResumableLoader | None:
        """That of the present or last training, for `profile()` and `origins`. None before the first."""
        return None if self._feed is None else self._feed.loader

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise ValueError("Trainer: training requires a train_dataset.")
        if self.get_sp_size() > 1:
            raise ResumableError(ULYSSES)
        settings.refuse_own_order(self, ResumableTrainerMixin, is_map_style=self._is_map_style)
        if self._is_starting and self.args.auto_find_batch_size:
            settings.fit_found_batch_size(self, len(self._data_parallel_ranks), self._saved_global_batch)
        if self._resume_from and not checkpoint.files_in(self._resume_from):
            if self._has_loaded_dataset:  # the user has kept the data state apart from the checkpoint
                return self._use(self._new_feed(self._lanes))
            return self._after_stock_trainer(self._resume_from)
        if self._resume_from and self._as_in_format_2 and checkpoint.read(self._resume_from)[0].get("began", 2) < 3:
            self.train_dataset = self._as_in_format_2()
        feed = self._new_feed(self._lanes)
        if self._resume_from:
            self._load(feed, self._resume_from)
        elif self._has_loaded_dataset:
            feed.leave_a_finished_epoch()
        return self._use(feed)

    def _begin_again(self, feed: Feed) -> None:
        """`auto_find_batch_size` has run out of memory. Trainer goes back to its first step, but keeps the weights."""
        feed.loader.close()
        if self._resume_from and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):  # those load them again
            self._load_from_checkpoint(str(self._resume_from))
        elif not self._resume_from and self.state.global_step > _MOST_STEPS_AGAIN:
            raise ResumableError(
                f"The memory ran out after {self.state.global_step:,} steps, and auto_find_batch_size would train on "
                "their rows again. Resume from the last checkpoint with a smaller per_device_train_batch_size."
            )

    @property
    def _saved_global_batch(self) -> int | None:
        """None unless it is to be kept."""
        if self._change_global_batch or not (self._resume_from and checkpoint.files_in(self._resume_from)):
            return None
        return int(checkpoint.read(self._resume_from)[2]["global_batch"])

    @property
    def _is_map_style(self) -> bool:
        return not isinstance(self.train_dataset, (IterableDataset, datasets.IterableDataset))

    @property
    def _has_loaded_dataset(self) -> bool:
        return isinstance(self.train_dataset, ResumableStream) and self.train_dataset.run.loaded is not None

    def _use(self, feed: Feed) -> Feed:
        if self._is_starting:  # a loader that is only asked for to look at must not be saved
            self._feed = feed
        collator, began = feed.loader.collate_fn, feed.dataset.run.present_plan.began
        assert collator is not None
        self._check_documents_stay_apart(feed.dataset, collator, began=began)
        if self._is_starting:
            self._check_hold_outs()
        return feed

    @property
    def _training_plan(self) -> Plan | None:
        stream = self.train_dataset if self._feed is None else self._feed.dataset
        return stream.run.present_plan if isinstance(stream, ResumableStream) else None

    @property
    def _data_parallel_ranks(self) -> range:
        replicas = self.get_tp_size() * self.get_cp_size()
        return range(self.args.process_index % replicas, self.args.world_size, replicas)

    def _new_feed(self, lanes: int | None) -> Feed:
        args, dataset, collator = self.args, self.train_dataset, self.data_collator
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        seed = args.seed if args.data_seed is None else args.data_seed
        stream = dataset if isinstance(dataset, ResumableStream) else resumable(dataset)
        if self._is_map_style:
            if args.train_sampling_strategy not in ("random", "sequential"):
                raise ResumableError(
                    f'train_sampling_strategy={args.train_sampling_strategy!r} cannot be resumed. Use "random".'
                )
            stream = stream.shuffle(seed) if args.train_sampling_strategy == "random" else stream
        run = stream.run.with_seed(seed, lanes)
        ranks = self._data_parallel_ranks
        loader = ResumableLoader(
            ResumableStream(run, stream.place, stream.row_type),
            settings.micro_batch(self, len(ranks)),
            args.dataloader_num_workers,
            self._collator_for(stream, collator),
            group=ranks if args.world_size > 1 else None,
            timeout=args.ddp_timeout,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            drop_last=args.dataloader_drop_last,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            collate_in=self._collate_in,
        )
        refuse_separate_models(loader, args.world_size, "Without a GPU, pass use_cpu=True to TrainingArguments.")
        rows_per_step, rows = loader.batch_size * len(ranks), run.plan.root.known_size.length
        return Feed(loader, rows_per_step) if rows is None else SizedFeed(loader, rows_per_step, rows)

    def _load(self, feed: Feed, folder: Path) -> None:
        extra = feed.loader.load(folder, self._allow)
        if not self._change_global_batch:
            keep_global_batch(self, extra["global_batch"], feed.batch_size, len(self._data_parallel_ranks))
        self._skip_steps |= set(extra["skip_steps"])
        self._steps_skipped = extra["steps_skipped"]
        feed.leave_a_finished_epoch()

    def _after_stock_trainer(self, folder: Path) -> Any:
        if self._on_missing_state == "error":
            raise StateMismatchError(
                f'{folder} has no data state: stock Trainer made it. Pass on_missing_state="replay" to the trainer to '
                'read up to its step in the old order, with the old GPU count and batch size; or "restart" to begin '
                "the data afresh."
            )
        if self._on_missing_state == "restart":
            warn(f"{folder} has no data state, so the data starts again at its first row.")
            return self._use(self._new_feed(self._lanes))
        feed, step = self._new_feed(1), json.loads((folder / TRAINER_STATE).read_bytes())["global_step"]
        stream = feed.dataset
        if is_random(stream.run.plan.root) or stream.place or self.args.dataloader_num_workers > 1:
            warn(
                "The old order came from a shuffle, a split or several workers, and only Trainer's own loader has it. "
                "This run replays with that loader, and its checkpoints have no data state either."
            )
            self.args.ignore_data_skip, self._replays = False, True
            return super().get_train_dataloader()
        warn(f"Replaying {step:,} steps once, on one lane. The checkpoints from here on resume at once.")
        batches = step * self.args.gradient_accumulation_steps
        if feed.loader.skip(batches) < batches:
            raise StateMismatchError(
                f'{folder} is past the first epoch, so its row is unknown. Pass on_missing_state="restart".'
            )
        return self._use(feed)

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._is_starting = False
        if self._feed is None and not self._replays:
            raise settings.unknown_position()
        epochs, steps = super()._init_training_state(max_steps, *args, **kwargs)
        if self.state.global_step >= max_steps:  # Trainer would take one more step before it looks at the count
            return self.state.num_train_epochs, steps
        if self._feed is not None and self._resume_from and checkpoint.files_in(self._resume_from):
            return self._feed.epoch, steps
        return epochs, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        feed = self._feed
        if feed is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if not feed.exhausted:
            self._skip_due_steps(feed.loader)
            self._before_fetch = (self.state.global_step, feed.loader.snapshot().state())
        given = feed.batches_given
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if len(batches) != feed.batches_given - given:
            raise settings.unknown_position()
        return batches, items

    def _skip_due_steps(self, loader: ResumableLoader) -> None:
        first, count = self.state.global_step + self._steps_skipped + 1, 0
        while first + count in self._skip_steps:
            count += 1
        if count:
            accumulation = self.args.gradient_accumulation_steps
            count = -(-loader.skip(count * accumulation) // accumulation)  # fewer at the end of an epoch
            self._steps_skipped += count
            logger.warning("Passed over the data of %d steps, from step %d.", count, first)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The data state goes first: before the checkpoint is complete, is pushed, or rotates others out."""
        if self._feed is not None:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            # An earlier try at this step must not make this one look complete, nor incomplete once it is.
            stale = [TRAINER_STATE, *[checkpoints.SENTINEL] * self.control.should_save]
            if self.args.should_save:
                for name in stale:
                    (folder / name).unlink(missing_ok=True)
            if self.control.should_save:
                self._save_together(self._feed, folder)
            else:
                self._save_alone(self._feed, folder)
        super()._save_checkpoint(model, trial)

    def _save_together(self, feed: Feed, folder: Path) -> None:
        feed.loader.save(folder, extra=self._extra(feed), write=self.args.should_save)
        self._last_save = _Save(folder, self.state.global_step, feed.loader.snapshot().plan.calls)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A resume does not repeat `on_save` or `on_epoch_end`, so weights that they set go into the checkpoint."""
        super()._maybe_log_save_evaluate(*args, **kwargs)
        feed, save = self._feed, self._last_save
        if feed is None or save is None or save.step != self.state.global_step:
            return
        if save.calls != feed.loader.snapshot().plan.calls:
            self._save_together(feed, save.folder)

    def _save_alone(self, feed: Feed, folder: Path) -> None:
        """On SIGTERM each rank saves on its own timer, perhaps with the next step's batches already fetched."""
        step, state = self._before_fetch or (None, None)
        if state is None or step != self.state.global_step:
            state = feed.loader.snapshot().state()
        ranks = self._data_parallel_ranks
        rank = ranks.index(self.args.process_index)
        manifest = {} if rank else feed.dataset.manifest()
        checkpoint.write(folder, checkpoint.rank_file(rank, len(ranks)), state, manifest, self._extra(feed))
        if self.args.should_save:
            (folder / checkpoint.STATE_FILE).unlink(missing_ok=True)

    def _extra(self, feed: Feed) -> dict[str, Any]:
        size = self.args.world_size
        generators = [f"rng_state_{rank}.pth" for rank in range(size)] if size > 1 else ["rng_state.pth"]
        return {
            "step": self.state.global_step,
            "global_batch": feed.rows_per_step * self.args.gradient_accumulation_steps,
            "skip_steps": sorted(self._skip_steps),
            "steps_skipped": self._steps_skipped,
            "takes_short_steps": takes_short_steps(),
            "last_files": [] if self.args.save_only_model else generators,
        }

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._feed is not None and "loss" in logs:
            progress, self.state.epoch = self._feed.loader.progress(), self._feed.epochs_done()
            logs.update(self._losses_by_source())
            logs.update(data_rows=progress.rows, data_share=round(progress.share, 6))
            for name, source in progress.sources.items():
                logs.update({f"data_{field}/{name}": value for field, value in source._asdict().items()})
            if progress.excluded:
                logs.update(data_excluded=progress.excluded)
            if progress.pack.packed:
                logs.update({f"data_tokens_{field}": value for field, value in progress.pack._asdict().items()})
        super().log(logs, *args, **kwargs)
