"""What released versions saved, and the pipelines that saved it."""
