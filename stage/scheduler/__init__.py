"""Who runs next, and on which pages. No tensors live here."""
