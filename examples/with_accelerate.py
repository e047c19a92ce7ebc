"""torchrun --nproc-per-node 2 examples/with_accelerate.py 'data/*.jsonl' out

Accelerate's usual loop. Two lines differ, and are marked.
"""

import torch
from accelerate import Accelerator
from common import Bigrams, make_stream, parse_arguments

import resumable_streams as rs
from resumable_streams.accelerate import register

if __name__ == "__main__":
    options = parse_arguments(__doc__)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=options.accumulation)
    model = Bigrams()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = rs.ResumableLoader(make_stream(options.files), batch_size=2, num_workers=1)  # was torch's DataLoader
    register(accelerator, loader)  # new
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    step = 0
    if saved := sorted(options.out.glob("step-*/complete")):
        accelerator.load_state(saved[-1].parent)
        step = int(saved[-1].read_text())

    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step % options.save_every == 0:
            accelerator.save_state(folder := options.out / f"step-{step:08d}")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                (folder / "complete").write_text(str(step))
        if step >= options.steps:
            break
    accelerator.end_training()
