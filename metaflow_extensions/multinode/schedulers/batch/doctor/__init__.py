"""`multinode doctor`: looks at an account for what would keep a gang from running, and starts nothing."""
