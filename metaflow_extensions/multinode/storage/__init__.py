"""Bytes in the flow's datastore, in a directory or in S3."""
