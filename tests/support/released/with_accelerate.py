"""torchrun --nproc-per-node 2 examples/with_accelerate.py 'data/*.jsonl' out"""

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from common import Bigrams, make_stream, parse_arguments

import resumable_streams as rs

MICRO_BATCH = 2

if __name__ == "__main__":
    options = parse_arguments(__doc__)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    accelerator.gradient_accumulation_steps = rs.accumulation_steps(
        options.global_batch, MICRO_BATCH, accelerator.num_processes
    )
    model = Bigrams()
    # The loader stays out of `prepare`, which would shard it a second time and lose most of the data.
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))

    with rs.ResumableLoader(make_stream(options.files), MICRO_BATCH, num_workers=1) as loader:
        step = 0
        if saved := sorted(options.out.glob("step-*/data_state.json")):
            step = loader.load(saved[-1].parent)["step"]
            accelerator.load_state(saved[-1].parent)
            accelerator.step = 0  # its count of micro-steps was for the old accumulation

        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**send_to_device(batch, accelerator.device))["loss"])
                optimizer.step()
                optimizer.zero_grad()
            step += accelerator.sync_gradients
            if accelerator.sync_gradients and step % options.save_every == 0:
                accelerator.save_state(folder := options.out / f"step-{step:08d}")
                loader.save(folder, extra={"step": step})
            if step >= options.steps:
                break
    accelerator.end_training()
