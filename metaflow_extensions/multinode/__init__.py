"""Multi-node training for Metaflow."""
