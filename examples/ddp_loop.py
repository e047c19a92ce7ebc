"""torchrun --nproc-per-node 2 examples/ddp_loop.py 'data/*.jsonl' out    (resume with any --nproc-per-node)"""

import torch
import torch.distributed as dist
from common import Bigrams, make_stream, parse_arguments
from torch.nn.parallel import DistributedDataParallel

import resumable_streams as rs

MICRO_BATCH = 2

if __name__ == "__main__":
    options = parse_arguments(__doc__)
    dist.init_process_group("gloo")
    model = DistributedDataParallel(Bigrams())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    accumulation = rs.accumulation_steps(options.global_batch, MICRO_BATCH, dist.get_world_size())

    with rs.ResumableLoader(make_stream(options.files), MICRO_BATCH, num_workers=1) as loader:
        step = 0
        # The data state is written last and atomically, so a folder that has one is complete.
        if saved := sorted(options.out.glob("step-*/data_state.json")):
            step = loader.load(saved[-1].parent)["step"]
            weights, moments = torch.load(saved[-1].with_name("model.pt"))
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)

        for micro_step, batch in enumerate(loader, 1):
            loss = model(**batch)["loss"]
            (loss / accumulation).backward()
            if micro_step % accumulation:
                continue
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % options.save_every == 0:
                folder = options.out / f"step-{step:08d}"
                if dist.get_rank() == 0:
                    folder.mkdir(parents=True, exist_ok=True)
                    torch.save([model.state_dict(), optimizer.state_dict()], folder / "model.pt")
                    print(f"step {step}: loss {loss.item():.3f}, {loader.progress().share:.1%} of the data read")
                loader.save(folder, extra={"step": step})  # on every rank
            if step >= options.steps:
                break
    dist.destroy_process_group()
