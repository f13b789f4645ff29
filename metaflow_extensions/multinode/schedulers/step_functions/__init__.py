"""A gang in a deployed flow: its state runs a small launcher job, which uses the Batch scheduler."""
