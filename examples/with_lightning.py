"""torchrun --nproc-per-node 2 examples/with_lightning.py 'data/*.jsonl' out

Lightning's usual code. One line differs, and is marked.
"""

import os

import lightning
import torch
from common import Bigrams, make_stream, parse_arguments
from lightning.pytorch.callbacks import ModelCheckpoint

import resumable_streams as rs


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Bigrams()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    trainer = lightning.Trainer(
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=options.steps,
        accumulate_grad_batches=options.accumulation,
        callbacks=[ModelCheckpoint(options.out, "{step:08d}", every_n_train_steps=options.save_every)],
        logger=False,
        enable_progress_bar=False,
    )
    loader = rs.ResumableLoader(make_stream(options.files), batch_size=2, num_workers=1)  # was torch's DataLoader
    trainer.fit(Model(), loader, ckpt_path=max(options.out.glob("*.ckpt"), default=None))
