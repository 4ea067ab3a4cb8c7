"""One router's process, and its link to the supervisor."""
