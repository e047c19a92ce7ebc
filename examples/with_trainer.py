"""torchrun --nproc-per-node 2 examples/with_trainer.py 'data/*.jsonl' out"""

import torch
from common import Bigrams, make_stream, parse_arguments
from transformers import TrainingArguments

from resumable_streams.trainer import ResumableTrainer

if __name__ == "__main__":
    options = parse_arguments(__doc__)
    arguments = TrainingArguments(
        options.out,
        max_steps=options.steps,
        save_steps=options.save_every,
        logging_steps=options.save_every,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=options.accumulation,
        dataloader_num_workers=1,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    trainer = ResumableTrainer(Bigrams(), arguments, train_dataset=make_stream(options.files))
    trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*")))
