"""How a patch is declared and probed, and the undoable ways to change torch. Nothing here imports torch."""
