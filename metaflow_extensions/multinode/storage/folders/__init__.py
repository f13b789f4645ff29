"""A gang's folders: each node's copy on its disk, and snapshots of their union in the datastore."""
