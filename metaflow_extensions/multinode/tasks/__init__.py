"""What a node's and a rank's processes run as a Metaflow task."""
