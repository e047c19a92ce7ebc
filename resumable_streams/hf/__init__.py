"""From `datasets` to a plan. No other part of the package touches its private attributes."""
