"""`transformers.Trainer`. Users import it from `resumable_streams.trainer`."""
