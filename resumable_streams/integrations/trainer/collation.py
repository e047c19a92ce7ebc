"""Trainer's collator for a wrapped stream, and the refusal of a model whose packed documents see each other."""

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...core.block import Row
from ...errors import ResumableError, warn
from ...loader.model_inputs import CollateFn, ModelInputs
from ...stages.pack.base import packings_in
from ...stages.pack.rows import POSITION_IDS
from ...stages.tokenize.base import TOKENS
from ...stream import ResumableStream
from ..packing import CONTEXT_PARALLELISM, WITHOUT_POSITION_IDS, refuse_leak
from .probe import Inputs, documents_see_each_other, probe_row

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object


class StreamCollation(_Trainer):  # type: ignore[misc]
    _leaks: bool | None = None
    """What the probe found. It runs once, before Trainer wraps the model."""

    def _collator_for(self, stream: ResumableStream, collator: CollateFn) -> ModelInputs:
        return self._for_the_model(ModelInputs.of(collator, stream.run.plan.root))

    def _for_the_model(self, inputs: ModelInputs) -> ModelInputs:
        return replace(inputs, for_transformers=True, model_takes_use_cache=self._takes_use_cache)

    @property
    def _takes_use_cache(self) -> bool:
        parameters = inspect.signature(self.model.forward).parameters.values()
        return any(each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in parameters)

    def _rows_to_keep_apart(self, stream: ResumableStream) -> Row | None:
        """A row like the stream's for the probe, if their documents are not to see each other."""
        if POSITION_IDS not in (stream.column_names or [POSITION_IDS]):
            return None
        return next((probe_row(each) for each in packings_in(stream.run.plan.root) if each.position_ids), None)

    def _way_to_join(self, stream: ResumableStream) -> str:
        return WITHOUT_POSITION_IDS

    def _check_documents_stay_apart(self, stream: ResumableStream, collator: CollateFn, *, began: int) -> None:
        """`began` is as in `Plan`."""
        row = self._rows_to_keep_apart(stream)
        if row is None:
            return
        if self.get_cp_size() > 1:
            refuse_leak(CONTEXT_PARALLELISM, self._way_to_join(stream), began)
        elif self._probe_finds_a_leak(row, collator):
            cause = f"{type(self.model).__name__} lets each see those before it, as a trial with your collator shows"
            remedy = self._way_to_join(stream)
            if "flash" in str(getattr(getattr(self.model, "config", None), "_attn_implementation", "")):
                remedy += " FlashAttention may need one row a batch: see rs.collate_packed(flatten=True)."
            refuse_leak(cause, remedy, began)

    def _probe_finds_a_leak(self, row: Row, collator: Any) -> bool:
        if self._leaks is not None:
            return self._leaks
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled

        def probe(batch: Inputs) -> bool:
            with self.accelerator.autocast():
                return documents_see_each_other(self.model, batch, self.args.device, is_sharded=is_sharded)

        try:
            batch = collator([row] * min(2, self.args.per_device_train_batch_size))
            try:
                self._leaks = probe(batch)
            except ValueError:  # a recurrent layer refuses the documents' bounds if it lacks the kernel for them
                self._leaks = probe({name: batch[name] for name in (TOKENS, POSITION_IDS, "use_cache")})
        except ResumableError:
            raise
        except Exception as error:
            self._leaks = False
            warn(
                f"Whether {type(self.model).__name__} keeps packed documents apart could not be tried, so make sure "
                f"that it reads position_ids: {type(error).__name__}: {str(error)[:200]}"
            )
        return self._leaks
