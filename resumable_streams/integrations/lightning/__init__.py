"""A loader under Lightning. Users pass it to `fit`, or use `resumable_streams.lightning.ResumableDataModule`."""
