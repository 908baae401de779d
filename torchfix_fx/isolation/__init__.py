"""What patches are built from. Nothing here imports torch."""
