"""A gang as one AWS Batch multi-node parallel job."""
