"""The held-out half. Whoever tunes a harness must not read this folder, or the journals of its tasks."""
