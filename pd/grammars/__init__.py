"""Building requests' grammars in processes of their own, beside the router."""
