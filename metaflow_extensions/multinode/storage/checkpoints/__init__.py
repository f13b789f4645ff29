"""A gang's checkpoints as the datastore has them. training/checkpoint/ turns them into tensors."""
