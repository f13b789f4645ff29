"""A strict AWS Batch for jobs and job definitions. Queues and compute environments stay moto's."""
