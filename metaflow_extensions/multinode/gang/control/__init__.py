"""The main node's view of the gang: who has checked in, what to do next, and who is at fault."""
