"""Kubernetes as a scheduler: each attempt of a gang is one Indexed Job, on a cluster with no operator."""
