"""The numbers behind the progress line and the card."""
