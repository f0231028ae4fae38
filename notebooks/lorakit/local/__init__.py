"""What stands in for the cloud on a laptop: an engine, a toy task, a gateway and a late bucket."""
