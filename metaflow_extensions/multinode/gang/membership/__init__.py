"""Which machines are the gang."""
