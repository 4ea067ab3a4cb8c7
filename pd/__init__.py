"""The parts of a cluster: its config, its workers, their KV hand-off and their launchers."""
