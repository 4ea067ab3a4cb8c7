"""The families in which most layers keep a recurrent state, and a few attend."""
