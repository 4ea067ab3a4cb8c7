"""What makes a cluster: its config, its workers, their hand-off and their launcher."""
