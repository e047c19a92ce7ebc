"""torchrun --nproc-per-node 2 examples/with_lightning.py 'data/*.jsonl' out"""

import os
import sys

import lightning
import torch
from common import Bigrams, make_stream, parse_arguments

import resumable_streams as rs

MICRO_BATCH = 2


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Bigrams()

    def on_load_checkpoint(self, checkpoint):
        # Lightning steps the optimizer by its count of batches, which must fit the new accumulation.
        counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
        shift = -counts["ready"] % self.trainer.accumulate_grad_batches
        counts.update({name: count + shift for name, count in counts.items()})

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Batches:
    """Hides the loader's own state_dict: Lightning would keep rank 0's alone, and give it to every rank."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

    def __len__(self):
        return sys.maxsize  # without a length Lightning fetches a batch ahead, which a checkpoint would lose


class Data(lightning.LightningDataModule):
    def __init__(self, files):
        super().__init__()
        self.loader = rs.ResumableLoader(make_stream(files), MICRO_BATCH, num_workers=1)

    def train_dataloader(self):
        self.loader.set_epoch(self.trainer.current_epoch)
        return Batches(self.loader)

    def state_dict(self):
        return self.loader.gather_state()  # Lightning calls this on every rank

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)

    def teardown(self, stage):
        self.loader.close()


if __name__ == "__main__":
    options, ranks = parse_arguments(__doc__), int(os.environ.get("WORLD_SIZE", 1))
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        options.out, "{step:08d}", every_n_train_steps=options.save_every
    )
    trainer = lightning.Trainer(
        devices=ranks,
        max_steps=options.steps,
        accumulate_grad_batches=rs.accumulation_steps(options.global_batch, MICRO_BATCH, ranks),
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), datamodule=Data(options.files), ckpt_path=max(options.out.glob("*.ckpt"), default=None))
